// lm_head, and choosing each sampled row's token.
#include "program.h"

namespace {

// A row after its norm, times `values`, with nothing quantised.
template <class Values>
float exact_product(const float* row, int width, const Norm& norm, const Values& values) {
  float squares = 0, sum = 0;
  for (int i = 0; i < width; ++i) {
    squares += row[i] * row[i];
    sum += row[i] * (norm.gain.empty() ? 1 : norm.gain[i]) * values(i);
  }
  return norm.gain.empty() ? sum : sum * (1 / std::sqrt(squares / width + norm.epsilon));
}

int exact_winner(const Best& best, const Weight& weight, const float* row, const Norm& norm) {
  Candidate winner;
  for (const Candidate& finalist : best.finalists) {
    const int token = finalist.token;
    if (token < 0) break;
    const float product =
        exact_product(row, weight.width, norm, [&](int i) { return weight.exact_value(token, i); });
    const Candidate exact = {product + weight.bias[token], token};
    if (exact.beats(winner)) winner = exact;
  }
  return std::isfinite(winner.logit) ? winner.token : -1;
}

}  // namespace

// The penalty multiplies logits, so it needs the `shift` that lm_head was packed without.
void Program::penalise(const SampledRow& sampled, float* logits, float shift) const {
  const Chunk& chunk = chunks_[sampled.chunk];
  const float penalty = sampled.draw->penalty;
  // All are read before any is written, so a token that came twice is penalised once.
  std::vector<Candidate> seen(chunk.start + sampled.row - chunk.first_row + 1);
  for (size_t at = 0; at < seen.size(); ++at) {
    const int token =
        cached_tokens_
            .get()[static_cast<size_t>(chunk.tables[0][at / kPageTokens]) * kPageTokens + at % kPageTokens];
    seen[at] = {logits[token] + shift, token};
  }
  for (const auto& [logit, token] : seen)
    logits[token] = (logit < 0 ? logit * penalty : logit / penalty) - shift;
}

void Program::sample_linear(const Handle& input, WeightHandle weight, Norm unpadded, std::vector<int> banned,
                            std::vector<float> offset) {
  require_input(input, *weight);
  require(input->sampled, "lm_head takes sampled rows");
  require(offset.empty() || static_cast<int>(offset.size()) == weight->width,
          "the offset's width differs from lm_head's");
  vocabulary_ = std::min(vocabulary_, weight->channels);
  for (int token : banned)
    if (token >= 0 && token < weight->channels) banned_.push_back(token);
  const WeightHandle finer = weight->for_sampling;
  require(!finer || (finer->channels == weight->channels && finer->width == weight->width),
          "the two forms of lm_head differ in size");
  // Drawing spoils the padding, so the logits have a size that no other rows will reuse.
  const Rows rows = input->rows, logits = new_rows(weight->channels, true, max_rows_ + 1)->rows;
  const Norm norm = padded(std::move(unpadded), weight->width);

  record("lm_head", [this, weight, finer, rows, logits, norm] {
    const int count = row_count(true);
    int tasks = 0;
    if (drawing_rows_ < count) {
      spread(machine_->pool.threads(), [&](int thread, int) { std::fill_n(best(thread), count, Best{}); });
      prepare_rows(*weight, rows, norm, count);
      const Rows output = drawing_rows_ && !finer ? logits : Rows{};
      tasks = multiply_rows({weight.get(), operand_, Epilogue::argmax, output, {}, &banned_, bans_.data()},
                            count);
    }
    if (drawing_rows_ && (finer || drawing_rows_ == count)) {
      const Weight& head = finer ? *finer : *weight;
      prepare_rows(head, rows, norm, count);
      tasks = multiply_rows({&head, operand_, Epilogue::store, logits}, count);
    }
    return tasks;
  });
  record("choose token", [this, weight, rows, logits, norm, offset] {
    chosen_.resize(sampled_.size());
    return spread(row_count(true), [&](int row, int) {
      if (const auto& draw = sampled_[row].draw) {
        if (draw->penalty != 1) {
          const auto values = [&](int i) { return offset.empty() ? 0 : offset[i]; };
          penalise(sampled_[row], logits.row(row), exact_product(rows.row(row), rows.width, norm, values));
        }
        if (bans_[row])
          for (int token : banned_) logits.row(row)[token] += kMinusInfinity;  // a NaN stays one
        chosen_[row] = isa_.draw_token(logits.row(row), logits.width, *draw);
        return;
      }
      Best all;
      for (int thread = 0; thread < machine_->pool.threads(); ++thread)
        for (const Candidate& finalist : best(thread)[row].finalists) {
          if (!finalist.beats(all.last())) break;
          all.offer(finalist);
        }
      const Candidate& first = all.finalists[0];
      chosen_[row] = !std::isfinite(first.logit) ? -1
                     : weight->exact             ? exact_winner(all, *weight, rows.row(row), norm)
                                                 : first.token;
    });
  });
}
