#include "program.h"

#include <numeric>

Norm padded(Norm norm, int width) {
  require(norm.gain.empty() || static_cast<int>(norm.gain.size()) == width,
          "the norm's width differs from its input's");
  if (!norm.gain.empty()) norm.gain.resize(round_up(width, kRotation));
  return norm;
}

// Padded, and with the weight's input scales taken out of its gain.
Norm input_norm(Norm norm, const Weight& weight) {
  const std::vector<float>& scales = weight.input_scales;
  if (norm.gain.empty()) norm = {std::vector<float>(scales.size(), 1), 0, true};
  norm = padded(std::move(norm), weight.width);
  for (size_t i = 0; i < scales.size(); ++i) norm.gain[i] /= scales[i];
  return norm;
}

// Rows per task of a linear layer: few enough to stay in L2 while panels stream past and to give every thread
// several tasks, yet enough that multiplying a panel takes longer than fetching it.
int rows_per_task(const Weight& weight, int rows, int threads) {
  constexpr int kCachedBytes = 256 << 10, kLeastRows = 96, kTasksPerThread = 16;
  const int cached_rows = kCachedBytes / (weight.padded_width * weight.format->input_bytes);
  const int for_cache = divide_up(rows, std::max(cached_rows, weight.format->uncached_rows));
  const int for_balance = std::min(divide_up(kTasksPerThread * threads, weight.panels), rows / kLeastRows);
  const int for_threads = divide_up(threads, weight.panels);
  const int parts =
      std::min(std::max({for_cache, for_balance, for_threads}), Pool::kMostTasks / weight.panels);
  return round_up(divide_up(rows, std::max(parts, 1)), weight.format->tile_rows);
}

Program::Program(std::shared_ptr<Machine> machine, int max_rows, CacheSpec cache_spec)
    : machine_(std::move(machine)),
      isa_(machine_->isa),
      max_rows_(max_rows),
      cache_spec_(std::move(cache_spec)),
      finished_(kTilesPerThread * machine_->pool.threads()) {
  require(max_rows > 0 && !cache_spec_.groups.empty(), "a program needs room for a row, and a cache");
  for (const CacheGroup& group : cache_spec_.groups) {
    require(group.pages > 0, "a group of layers needs a page");
    require(group.kv_heads > 0 && group.heads > 0 && group.heads % group.kv_heads == 0,
            "query heads must be a multiple of KV heads");
    require(
        group.table >= 0 && (group.long_rotary.empty() || group.long_rotary.size() == group.rotary.size()),
        "a group needs a block table, and RoPE tables of one size");
    const int rotary = group.head_dim - group.latent;
    require(group.latent >= 0 && rotary > 0 && rotary % 2 == 0 && group.head_dim <= kMaxHeadDim,
            "a head needs an even number of rotary values, and holds at most 576 in all");
    require(!group.latent || (group.kv_heads == 1 && cache_spec_.format != KvFormat::int8),
            "all heads share one latent, and it is never int8");
  }
  best_ = machine_->allocate<Best>(machine_->pool.threads() * best_stride());
  cached_tokens_ = machine_->allocate<int>(static_cast<size_t>(cache_spec_.groups[0].pages) * kPageTokens);
}

void Program::record(const std::string& name, std::function<int()> operation) {
  operations_.push_back({costs_.try_emplace(name).first, std::move(operation), 0});
}

void Program::require_own(const Handle& activations) const {
  require(std::count(buffers_.begin(), buffers_.end(), activations), "these rows belong to another program");
}

Program::Handle Program::new_rows(int width, bool sampled, int capacity) {
  require(width > 0, "rows need a width");
  capacity = capacity ? capacity : max_rows_;
  for (const Handle& buffer : buffers_)
    if (buffer.use_count() == 1 && buffer->rows.width == width && buffer->sampled == sampled &&
        buffer->capacity == capacity)
      return buffer;
  // An odd number of cache lines, so that a column does not fall into one cache set.
  const int stride = round_up(width, kRotation) + 16;
  const auto memory = machine_->allocate<float>(static_cast<size_t>(capacity) * stride);
  buffers_.push_back(
      std::make_shared<Activations>(Activations{{memory.get(), width, stride}, sampled, capacity, memory}));
  return buffers_.back();
}

Program::Handle Program::embed(WeightHandle table, std::vector<float> offset, float scale) {
  require(static_cast<int>(offset.size()) == table->width, "the offset's width differs from the table's");
  require(table->exact || table->format->unpack, "a grouped table needs its exact copy");
  machine_->require_ready(*table);
  vocabulary_ = std::min(vocabulary_, table->channels);
  const Handle output = new_rows(table->width, false);
  record("embed", [this, table, offset, scale, rows = output->rows] {
    return spread(row_count(false), [&](int row, int) {
      if (table->exact)
        for (int i = 0; i < rows.width; ++i) rows.row(row)[i] = table->exact_value(tokens_[row], i);
      else
        table->format->unpack(*table, tokens_[row], rows.row(row));
      for (int i = 0; i < rows.width; ++i) rows.row(row)[i] = (rows.row(row)[i] + offset[i]) * scale;
    });
  });
  return output;
}

Program::Handle Program::given_states(int width) {
  require(!state_width_, "a chunk has one set of states");
  const Handle output = new_rows(width, false);
  state_width_ = width;
  record("given states", [this, rows = output->rows] {
    return spread(row_count(false),
                  [&](int row, int) { std::copy_n(states_[row], rows.width, rows.row(row)); });
  });
  return output;
}

Program::Handle Program::join(const std::vector<std::pair<Handle, Norm>>& parts) {
  std::vector<std::pair<Rows, Norm>> sources;
  int width = 0;
  for (const auto& [part, norm] : parts) {
    require_own(part);
    require(part->sampled == parts[0].first->sampled, "the parts have different rows");
    sources.emplace_back(part->rows, padded(norm, part->rows.width));
    width += part->rows.width;
  }
  const Handle output = new_rows(width, width && parts[0].first->sampled);
  record("join", [this, sources, sampled = output->sampled, rows = output->rows] {
    return spread(row_count(sampled), [&](int row, int) {
      float* to = rows.row(row);
      for (const auto& [source, norm] : sources) {
        std::copy_n(source.row(row), source.width, to);
        if (!norm.gain.empty()) {
          const float squares = std::inner_product(to, to + source.width, to, 0.f);
          const float factor = 1 / std::sqrt(squares / source.width + norm.epsilon);
          for (int i = 0; i < source.width; ++i) to[i] *= factor * norm.gain[i];
        }
        to += source.width;
      }
    });
  });
  return output;
}

void Program::reserve_scratch(int padded_width) {
  if (padded_width <= scratch_width_) return;
  scratch_width_ = padded_width;
  scratch_ = machine_->allocate<float>(static_cast<size_t>(machine_->pool.threads()) * padded_width);
}

// Also makes room to prepare it.
void Program::require_input(const Handle& input, const Weight& weight) {
  require_own(input);
  require(input->rows.width == weight.width, "the weight's width differs from its input's");
  machine_->require_ready(weight);
  operand_.reserve(*machine_, max_rows_, weight.padded_width);
  reserve_scratch(weight.padded_width);
}

// In one task. A tile's rows share cache lines, so a small tile is left to one thread.
int rows_to_prepare(const Weight& weight) {
  const int tile_rows = weight.format->tile_rows;
  return tile_rows < 2 * kRowsWorthSharing ? tile_rows : kRowsWorthSharing;
}

int Program::prepare_rows(const Weight& weight, const Rows& rows, const Norm& norm, int count) {
  constexpr int kTasksPerThread = 8;  // claiming one waits for the last one's stores
  const int least = rows_to_prepare(weight);
  const int task_rows = least * std::max(count / (least * kTasksPerThread * machine_->pool.threads()), 1);
  return spread(divide_up(count, task_rows), [&](int task, int thread) {
    const int first = task * task_rows;
    weight.format->prepare(weight, rows, norm, operand_, first, std::min(first + task_rows, count),
                           scratch(thread));
  });
}

int Program::multiply_rows(const Linear& linear, int count) {
  if (count == 0) return 0;
  const Weight& weight = *linear.weight;
  const int threads = machine_->pool.threads();
  const int task_rows = rows_per_task(weight, count, threads);
  return spread(divide_up(count, task_rows) * weight.panels, [&](int task, int thread) {
    const int first = task / weight.panels * task_rows;
    weight.format->multiply(linear, task % weight.panels, first, std::min(first + task_rows, count),
                            best(thread));
  });
}

void Program::record_linear(const std::string& name, const Handle& input, WeightHandle weight, Norm norm,
                            Epilogue epilogue, Rows output, Gate gate) {
  require_input(input, *weight);
  const bool sampled = input->sampled;
  record("norm and quantise",
         [this, sampled, weight, rows = input->rows, norm = input_norm(std::move(norm), *weight)] {
           return prepare_rows(*weight, rows, norm, row_count(sampled));
         });
  record(name, [this, sampled, weight, epilogue, output, gate] {
    return multiply_rows({weight.get(), operand_, epilogue, output, gate}, row_count(sampled));
  });
}

Program::Handle Program::linear(const Handle& input, WeightHandle weight, Norm norm) {
  const Handle output = new_rows(weight->channels, input->sampled);
  record_linear("linear", input, weight, std::move(norm), Epilogue::store, output->rows);
  return output;
}

int gated_width(const Weight& weight) {
  const int half = weight.format->panel / 2, last_panel = weight.channels - (weight.panels - 1) * 2 * half;
  require(last_panel > half, "a gated weight ends with up channels");
  return weight.channels - weight.panels * half;
}

Program::Handle Program::gated_linear(const Handle& input, WeightHandle weight, Norm norm, bool gelu) {
  const Handle output = new_rows(gated_width(*weight), input->sampled);
  record_linear("gated linear", input, weight, std::move(norm), Epilogue::gate, output->rows, {0, 1, gelu});
  return output;
}

void Program::add_linear(const Handle& residual, const Handle& input, WeightHandle weight) {
  require_own(residual);
  require(residual->rows.width == weight->channels && residual->sampled == input->sampled,
          "the residual's shape differs from the matmul's");
  record_linear("residual linear", input, weight, {}, Epilogue::add, residual->rows);
}

Program::Handle Program::sampled_rows(const Handle& input) {
  require_own(input);
  require(!input->sampled, "these rows are sampled already");
  const Handle output = new_rows(input->rows.width, true);
  record("sampled rows", [this, from = input->rows, to = output->rows] {
    return spread(row_count(true),
                  [&](int row, int) { std::copy_n(from.row(sampled_[row].row), from.width, to.row(row)); });
  });
  return output;
}

void Program::plan_rows(const std::vector<ChunkRequest>& requests) {
  tokens_.clear(), chunks_.clear(), states_.clear();
  require(!requests.empty(), "a step needs a chunk");
  for (const ChunkRequest& chunk : requests) {
    const int count = static_cast<int>(chunk.tokens.size());
    const size_t end = static_cast<size_t>(chunk.start) + count;
    require(count > 0 && tokens_.size() + count <= static_cast<size_t>(max_rows_),
            "a chunk is empty, or the step has more rows than the program");
    for (const CacheGroup& group : cache_spec_.groups) {
      require(static_cast<size_t>(group.table) < chunk.tables.size(),
              "each group of layers needs a block table");
      const std::vector<int>* table = &chunk.tables[group.table];
      require(chunk.start >= 0 && end <= group.positions(), "a position lies outside the RoPE table");
      require(end <= table->size() * kPageTokens, "a block table is too short for its tokens");
      for (int page : *table) require(page >= 0 && page < group.pages, "a page lies outside the KV cache");
    }
    const int read = chunk.samples + static_cast<int>(chunk.scored.size());
    require(chunk.samples >= 0 && chunk.samples <= count && read <= count,
            "a chunk samples rows that it lacks");
    require(chunk.sampling.empty() || static_cast<int>(chunk.sampling.size()) == chunk.samples,
            "each sampled row needs its sampling parameters");
    for (int token : chunk.tokens)
      require(token >= 0 && token < vocabulary_, "a token lies outside the vocabulary");
    chunks_.push_back(
        {row_count(false), count, chunk.start, chunk.tables.data(), chunk.samples, chunk.long_rope, read});
    require(chunk.states.size() == count * state_width_,
            "a chunk's states are not those that the pass takes");
    for (int row = 0; state_width_ && row < count; ++row)
      states_.push_back(&chunk.states[row * state_width_]);
    tokens_.insert(tokens_.end(), chunk.tokens.begin(), chunk.tokens.end());
    for (size_t at = chunk.start; at < end; ++at)
      cached_tokens_
          .get()[static_cast<size_t>(chunk.tables[0][at / kPageTokens]) * kPageTokens + at % kPageTokens] =
          chunk.tokens[at - chunk.start];
  }
}

void Program::plan_samples(const std::vector<ChunkRequest>& requests) {
  sampled_.clear(), bans_.clear();
  std::vector<SampledRow> scored;
  const auto is_token = [&](int token) { return token >= 0 && token < head_channels_; };
  int places = 0;
  for (int index = 0; index < static_cast<int>(requests.size()); ++index) {
    const ChunkRequest& chunk = requests[index];
    require(chunk.logprobs ? *chunk.logprobs >= 0 && *chunk.logprobs < 1 << 30 : chunk.scored.empty(),
            "scored rows need a number of likeliest tokens");
    int row = chunks_[index].first_row + chunks_[index].tokens - chunks_[index].read;
    for (int token : chunk.scored) {
      require(is_token(token), "a scored token lies outside the vocabulary");
      scored.push_back({row++, index, nullptr, chunk.logprobs, places++, token});
    }
    for (int sample = 0; sample < chunk.samples; ++sample) {
      const SamplingParams* draw = chunk.sampling.empty() ? nullptr : &chunk.sampling[sample];
      sampled_.push_back({row++, index, draw, chunk.logprobs, chunk.logprobs ? places++ : -1, -1});
      bans_.push_back(chunk.bans_eos);
    }
    for (const SamplingParams& draw : chunk.sampling) {
      require(draw.prompt_length >= 0, "a prompt's length is negative");
      for (const auto& bias : draw.bias) require(is_token(bias.first), "a bias lies outside the vocabulary");
    }
  }
  chosen_.resize(sampled_.size()), logprobs_.resize(places);
  sampled_.insert(sampled_.end(), scored.begin(), scored.end());
  sampled_places_.resize(tokens_.size());
  for (size_t place = 0; place < sampled_.size(); ++place) sampled_places_[sampled_[place].row] = place;
}

std::vector<int> Program::run(const std::vector<ChunkRequest>& requests) {
  std::lock_guard<std::mutex> lock(machine_->busy);
  plan_rows(requests);
  plan_samples(requests);
  plan_pieces();
  plan_states(requests);
  tiled_for_ = {};
  auto clock = std::chrono::steady_clock::now();
  for (Operation& operation : operations_) {
    Cost& cost = operation.kind->second;
    cost.tasks = operation.run();
    const auto start = std::exchange(clock, std::chrono::steady_clock::now());
    cost.seconds += operation.seconds = std::chrono::duration<double>(clock - start).count();
  }
  return chosen_;
}

std::vector<std::pair<std::string, double>> Program::timeline() const {
  std::vector<std::pair<std::string, double>> timeline;
  for (const Operation& operation : operations_)
    timeline.emplace_back(operation.kind->first, operation.seconds);
  return timeline;
}
