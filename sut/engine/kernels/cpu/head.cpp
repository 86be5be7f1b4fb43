// lm_head, and what follows from each sampled row's logits: its token and its log-probabilities.
#include "program.h"

// Rows that only score take turns in the logits' buffer, so a prompt's logits never exist all at once.
constexpr int kScoredRows = 96;

struct Head {
  std::shared_ptr<Weight> weight;
  Rows input;
  Norm norm, packed_norm;  // for the exact copy, and for the matmul
  std::vector<float> offset;
  float cap;

  // A row after its norm, times `values`, with nothing quantised.
  template <class Values>
  float exact_product(int index, const Values& values) const {
    const float* row = input.row(index);
    float squares = 0, sum = 0;
    for (int i = 0; i < input.width; ++i) {
      squares += row[i] * row[i];
      sum += row[i] * (norm.gain.empty() ? 1 : norm.gain[i]) * values(i);
    }
    return norm.gain.empty() ? sum : sum * (1 / std::sqrt(squares / input.width + norm.epsilon));
  }

  float exact_logit(int row, int token) const {
    return exact_product(row, [&](int i) { return weight->exact_value(token, i); }) + weight->bias[token];
  }

  // What all of a row's logits lack, since lm_head was packed without its offset.
  float shift(int row) const {
    return offset.empty() ? 0 : exact_product(row, [&](int i) { return offset[i]; });
  }

  int winner(const Best& best, int row) const {
    if (!std::isfinite(best.finalists[0].logit)) return -1;
    if (!weight->exact) return best.finalists[0].token;
    Candidate winner;
    for (const Candidate& finalist : best.finalists) {
      if (finalist.token < 0) break;
      const Candidate exact = {exact_logit(row, finalist.token), finalist.token};
      if (exact.beats(winner)) winner = exact;
    }
    return std::isfinite(winner.logit) ? winner.token : -1;
  }

  // The best few logits are computed again, as for `winner`, so that its token is also the likeliest.
  Logprobs score(const Isa& isa, int row, float* logits, int token, int top) const {
    const int refined = weight->exact ? Best::kCount : 0;
    std::vector<Candidate> best(std::min(top + refined, weight->channels));
    double total = isa.log_sum(logits, weight->channels, best.data(), static_cast<int>(best.size()));
    if (token < 0 || !std::isfinite(total)) return {NAN, {}};
    const float lack = cap ? shift(row) : 0;
    double share = 1;
    for (int at = 0; at < std::min<int>(refined, best.size()) && best[at].token >= 0; ++at) {
      float logit = exact_logit(row, best[at].token);
      if (cap) logit = cap * std::tanh((logit + lack) / cap);
      share += std::exp(logit - total) - std::exp(best[at].logit - total);
      logits[best[at].token] = best[at].logit = logit;
    }
    total += std::log(share);
    std::sort(best.begin(), best.end(), [](const Candidate& a, const Candidate& b) { return a.beats(b); });
    const auto logprob = [&](float logit) { return static_cast<float>(std::min(logit - total, 0.0)); };
    Logprobs result = {logprob(logits[token]), {}};
    for (int at = 0; at < std::min<int>(top, best.size()) && best[at].token >= 0; ++at)
      result.second.emplace_back(best[at].token, logprob(best[at].logit));
    return result;
  }
};

namespace {

void apply_mask(const std::vector<uint32_t>& mask, float* logits, int count) {
  for (int first = 0; first < count; first += 32) {
    uint32_t banned = static_cast<size_t>(first / 32) < mask.size() ? ~mask[first / 32] : ~0u;
    if (banned == ~0u)  // rows are padded to whole words
      std::fill_n(logits + first, 32, kMinusInfinity);
    else
      for (; banned; banned &= banned - 1) logits[first + __builtin_ctz(banned)] = kMinusInfinity;
  }
}

}  // namespace

// All that kernels/sampler.py does to a row's logits before the temperature.
void Program::adjust(const Head& head, int row, float* logits) const {
  const SamplingParams& draw = *sampled_[row].draw;
  const Chunk& chunk = chunks_[sampled_[row].chunk];
  const int length = chunk.start + sampled_[row].row - chunk.first_row + 1;
  // All are read before any is written, so a token that came twice is penalised once.
  const auto seen_from = [&](int first) {
    std::vector<Candidate> seen;
    for (int at = first; at < length; ++at) {
      const size_t page = chunk.tables[0][at / kPageTokens];
      const int token = cached_tokens_.get()[page * kPageTokens + at % kPageTokens];
      if (token < head_channels_) seen.push_back({logits[token], token});
    }
    return seen;
  };
  if (draw.penalty != 1) {
    const float shift = head.cap ? 0 : head.shift(row);  // this penalty multiplies, so their level matters
    for (const auto& [stored, token] : seen_from(0)) {
      const float logit = stored + shift;
      logits[token] = (logit < 0 ? logit * draw.penalty : logit / draw.penalty) - shift;
    }
  }
  if (draw.presence || draw.frequency) {
    const std::vector<Candidate> seen = seen_from(draw.prompt_length);
    for (const auto& [logit, token] : seen) logits[token] = logit - draw.presence;
    for (const Candidate& each : seen) logits[each.token] -= draw.frequency;
  }
  for (const auto& [token, bias] : draw.bias) logits[token] += bias;
  if (draw.mask) apply_mask(*draw.mask, logits, head.weight->channels);
  if (bans_[row])
    for (int token : banned_) logits[token] += kMinusInfinity;  // a NaN stays one
}

int Program::choose_token(const Head& head, int row, float* logits) {
  const SampledRow& sampled = sampled_[row];
  const int count = head.weight->channels;
  if (head.cap && (sampled.draw || sampled.top)) isa_.soft_cap(logits, count, head.shift(row), head.cap);
  std::vector<float> unspoilt;
  int token;
  if (sampled.draw) {
    if (sampled.top) unspoilt.assign(logits, logits + round_up(count, kRotation));
    adjust(head, row, logits);
    token = isa_.draw_token(logits, count, *sampled.draw);
  } else {
    Best all;
    for (int thread = 0; thread < machine_->pool.threads(); ++thread)
      for (const Candidate& finalist : best(thread)[row].finalists) {
        if (!finalist.beats(all.last())) break;
        all.offer(finalist);
      }
    token = head.winner(all, row);
  }
  if (sampled.top)
    logprobs_[sampled.place] =
        head.score(isa_, row, sampled.draw ? unspoilt.data() : logits, token, *sampled.top);
  return token;
}

std::shared_ptr<const Head> Program::new_head(const Handle& input, WeightHandle weight, Norm norm,
                                              std::vector<float> offset, float cap) {
  require_input(input, *weight);
  require(input->sampled, "lm_head takes sampled rows");
  require(offset.empty() || static_cast<int>(offset.size()) == weight->width,
          "the offset's width differs from lm_head's");
  const WeightHandle finer = weight->for_sampling;
  require(!finer || (finer->channels == weight->channels && finer->width == weight->width &&
                     finer->input_scales == weight->input_scales),
          "the two forms of lm_head differ in size or scales");
  return std::make_shared<Head>(Head{weight, input->rows, padded(norm, weight->width),
                                     input_norm(norm, *weight), std::move(offset), cap});
}

Program::Handle Program::logits(const Handle& input, WeightHandle weight, Norm norm,
                                std::vector<float> offset, float cap) {
  const auto head = new_head(input, weight, norm, std::move(offset), cap);
  const Handle output = linear(input, weight->for_sampling ? weight->for_sampling : weight, norm);
  if (cap)
    record("soft cap", [this, head, rows = output->rows] {
      return spread(row_count(true), [&](int row, int) {
        isa_.soft_cap(rows.row(row), rows.width, head->shift(row), head->cap);
      });
    });
  return output;
}

void Program::sample_linear(const Handle& input, WeightHandle weight, Norm norm, std::vector<int> banned,
                            std::vector<float> offset, float cap) {
  const auto head = new_head(input, weight, std::move(norm), std::move(offset), cap);
  head_channels_ = weight->channels;
  for (int token : banned)
    if (token >= 0 && token < weight->channels) banned_.push_back(token);
  const WeightHandle fine = weight->for_sampling ? weight->for_sampling : weight;
  // Drawing spoils the padding, so the logits have a size that no other rows will reuse.
  const Rows logits = new_rows(weight->channels, true, max_rows_ + 1)->rows;
  const auto store_logits = [this, head, fine, logits](int first, int count) {
    prepare_rows(*fine, {head->input.row(first), head->input.width, head->input.stride}, head->packed_norm,
                 count);
    return multiply_rows({fine.get(), operand_, Epilogue::store, logits}, count);
  };

  record("lm_head", [this, head, weight, fine, logits, store_logits] {
    const int count = static_cast<int>(chosen_.size());
    const auto rows = sampled_.begin(), end = rows + count;
    const bool stores = std::any_of(rows, end, [](const SampledRow& row) { return row.draw || row.top; });
    const bool ranks = std::any_of(rows, end, [](const SampledRow& row) { return !row.draw; });
    int tasks = 0;
    if (ranks) {
      spread(machine_->pool.threads(), [&](int thread, int) { std::fill_n(best(thread), count, Best{}); });
      prepare_rows(*weight, head->input, head->packed_norm, count);
      const Rows output = stores && fine == weight ? logits : Rows{};
      tasks = multiply_rows({weight.get(), operand_, Epilogue::argmax, output, {}, &banned_, bans_.data()},
                            count);
    }
    return stores && (fine != weight || !ranks) ? store_logits(0, count) : tasks;
  });
  record("choose token", [this, head, logits] {
    return spread(static_cast<int>(chosen_.size()),
                  [&](int row, int) { chosen_[row] = choose_token(*head, row, logits.row(row)); });
  });
  record("score prompts", [this, head, logits, store_logits] {
    int tasks = 0;
    for (int first = static_cast<int>(chosen_.size()); first < row_count(true); first += kScoredRows) {
      const int count = std::min(kScoredRows, row_count(true) - first);
      tasks = store_logits(first, count);
      spread(count, [&](int at, int) {
        const SampledRow& row = sampled_[first + at];
        if (head->cap) isa_.soft_cap(logits.row(at), logits.width, head->shift(first + at), head->cap);
        logprobs_[row.place] = head->score(isa_, first + at, logits.row(at), row.next_token, *row.top);
      });
    }
    return tasks;
  });
}
