#include "program.h"

namespace {

// With fewer attention tiles per thread than this, their contexts are split between threads too.
constexpr int kTilesPerThread = 4;
// Below this many rows, handing a small operation to other threads costs more than doing it.
constexpr int kRowsWorthSharing = 4;

Norm padded(Norm norm, int width) {
  require(norm.gain.empty() || static_cast<int>(norm.gain.size()) == width,
          "the norm's width differs from its input's");
  if (!norm.gain.empty()) norm.gain.resize(round_up(width, kRotation));
  return norm;
}

// Rows per task of a linear layer: few enough to stay in L2 while panels stream past and to give every thread
// several tasks, yet enough that multiplying a panel takes longer than fetching it.
int rows_per_task(const Weight& weight, int rows, int tile_rows, int threads) {
  constexpr int kCachedBytes = 256 << 10, kLeastRows = 96, kTasksPerThread = 16;
  const int cached_rows = kCachedBytes / (weight.padded_width * format_bytes(weight.format));
  const int for_cache = divide_up(rows, std::max(cached_rows, kLeastRows));
  const int for_balance = std::min(divide_up(kTasksPerThread * threads, weight.panels), rows / kLeastRows);
  const int for_threads = divide_up(threads, weight.panels);
  return round_up(divide_up(rows, std::max({for_cache, for_balance, for_threads})), tile_rows);
}

// The finalist with the highest logit when neither the row nor the weights are quantised.
int exact_winner(const Best& best, const Weight& weight, const float* row, const Norm& norm) {
  const auto gain = [&](int i) { return norm.gain.empty() ? 1 : norm.gain[i]; };
  float squares = 0;
  for (int i = 0; i < weight.width; ++i) squares += row[i] * row[i];
  const float factor = norm.gain.empty() ? 1 : 1 / std::sqrt(squares / weight.width + norm.epsilon);
  Candidate winner;
  for (const Candidate& finalist : best.finalists) {
    if (finalist.token < 0) break;
    float sum = 0;
    for (int i = 0; i < weight.width; ++i) sum += row[i] * gain(i) * weight.exact_value(finalist.token, i);
    const Candidate exact = {sum * factor + weight.bias[finalist.token], finalist.token};
    if (exact.beats(winner)) winner = exact;
  }
  return std::isfinite(winner.logit) ? winner.token : -1;
}

}  // namespace

Program::Program(std::shared_ptr<Machine> machine, int max_rows, CacheSpec cache_spec)
    : machine_(std::move(machine)),
      isa_(machine_->isa),
      max_rows_(max_rows),
      cache_spec_(std::move(cache_spec)),
      finished_(kTilesPerThread * machine_->pool.threads()) {
  require(max_rows > 0 && cache_spec_.pages > 0, "a program needs room for a row and a page");
  require(cache_spec_.kv_heads > 0 && cache_spec_.heads > 0 && cache_spec_.heads % cache_spec_.kv_heads == 0,
          "query heads must be a multiple of KV heads");
  require(cache_spec_.head_dim > 0 && cache_spec_.head_dim % 2 == 0 && cache_spec_.head_dim <= kMaxHeadDim,
          "the head size must be even and at most 256");
  require(!is_grouped(cache_spec_.format), "the KV cache has no such format");
  operand_scales_ = machine_->allocate<float>(max_rows);
}

void Program::record(const std::string& name, std::function<int()> operation) {
  operations_.push_back({costs_.try_emplace(name).first, std::move(operation), 0});
}

void Program::require_own(const Handle& activations) const {
  require(std::count(buffers_.begin(), buffers_.end(), activations), "these rows belong to another program");
}

Program::Handle Program::new_rows(int width, bool sampled) {
  require(width > 0, "rows need a width");
  for (const Handle& buffer : buffers_)
    if (buffer.use_count() == 1 && buffer->rows.width == width && buffer->sampled == sampled) return buffer;
  // An odd number of cache lines, so that a column does not fall into one cache set.
  const int stride = round_up(width, kRotation) + 16;
  const auto memory = machine_->allocate<float>(static_cast<size_t>(max_rows_) * stride);
  buffers_.push_back(
      std::make_shared<Activations>(Activations{{memory.get(), width, stride}, sampled, memory}));
  return buffers_.back();
}

Program::Handle Program::embed(WeightHandle table, std::vector<float> offset) {
  require(static_cast<int>(offset.size()) == table->width, "the offset's width differs from the table's");
  require(table->exact || !is_grouped(table->format), "a grouped table needs its exact copy");
  machine_->require_ready(*table);
  vocabulary_ = std::min(vocabulary_, table->channels);
  const Handle output = new_rows(table->width, false);
  record("embed", [this, table, offset, rows = output->rows] {
    return spread(row_count(false), [&](int row, int) {
      isa_.unpack(*table, tokens_[row], rows.row(row));
      for (int i = 0; i < rows.width; ++i) rows.row(row)[i] += offset[i];
    });
  });
  return output;
}

void Program::record_linear(const std::string& name, const Handle& input, WeightHandle weight, Norm norm,
                            Epilogue epilogue, Rows output) {
  require_own(input);
  require(input->rows.width == weight->width, "the weight's width differs from its input's");
  machine_->require_ready(*weight);
  const int tile_rows = isa_.tile_rows(weight->format), threads = machine_->pool.threads();
  const bool sampled = input->sampled;
  if (weight->padded_width > operand_width_) {
    constexpr int kLargestTile = 12;
    operand_width_ = weight->padded_width;
    const size_t values = static_cast<size_t>(max_rows_ + kLargestTile) * operand_width_;
    operand_ = machine_->arena.allocate(sizeof(float) * values);
    operand_groups_ = machine_->allocate<GroupScale>(values / kPageTokens);
    scratch_ = machine_->allocate<float>(static_cast<size_t>(threads) * operand_width_);
  }
  record("norm and quantise",
         [this, sampled, weight, rows = input->rows, norm = padded(std::move(norm), weight->width)] {
           const int count = row_count(sampled);
           return spread(divide_up(count, kRowsWorthSharing), [&](int task, int thread) {
             const int first = task * kRowsWorthSharing;
             isa_.prepare(*weight, rows, norm, operand(), first, std::min(first + kRowsWorthSharing, count),
                          scratch_.get() + static_cast<size_t>(thread) * operand_width_);
           });
         });
  record(name, [this, sampled, weight, epilogue, output, tile_rows, threads] {
    const int count = row_count(sampled);
    if (count == 0) return 0;
    const Linear linear = {weight.get(), operand(), epilogue, output, &banned_, bans_.data()};
    const int task_rows = rows_per_task(*weight, count, tile_rows, threads);
    return spread(divide_up(count, task_rows) * weight->panels, [&](int task, int thread) {
      const int first = task / weight->panels * task_rows;
      isa_.multiply(linear, task % weight->panels, first, std::min(first + task_rows, count),
                    best_.data() + thread * (best_.size() / threads));
    });
  });
}

Program::Handle Program::linear(const Handle& input, WeightHandle weight, Norm norm) {
  const Handle output = new_rows(weight->channels, input->sampled);
  record_linear("linear", input, weight, std::move(norm), Epilogue::store, output->rows);
  return output;
}

// Each panel of the weight holds a vector of gate channels and the matching vector of up channels.
Program::Handle Program::gated_linear(const Handle& input, WeightHandle weight, Norm norm) {
  const int last_panel = weight->channels - (weight->panels - 1) * 2 * isa_.lanes;
  require(last_panel > isa_.lanes, "a gated weight ends with up channels");
  const Handle output = new_rows(weight->channels - weight->panels * isa_.lanes, input->sampled);
  record_linear("gated linear", input, weight, std::move(norm), Epilogue::gate, output->rows);
  return output;
}

void Program::add_linear(const Handle& residual, const Handle& input, WeightHandle weight) {
  require_own(residual);
  require(residual->rows.width == weight->channels && residual->sampled == input->sampled,
          "the residual's shape differs from the matmul's");
  record_linear("residual linear", input, weight, {}, Epilogue::add, residual->rows);
}

void Program::argmax_linear(const Handle& input, WeightHandle weight, Norm norm, std::vector<int> banned) {
  require(input->sampled, "argmax takes sampled rows");
  banned_ = std::move(banned);
  record_linear("lm_head", input, weight, norm, Epilogue::argmax, {});
  record("choose token", [this, weight, norm, rows = input->rows] {
    chosen_.resize(sampled_.size());
    return spread(row_count(true), [&](int row, int) {
      Best best;
      for (size_t i = row; i < best_.size(); i += best_.size() / machine_->pool.threads())
        for (const Candidate& finalist : best_[i].finalists) best.offer(finalist);
      const Candidate& first = best.finalists[0];
      chosen_[row] = !std::isfinite(first.logit) ? -1
                     : weight->exact             ? exact_winner(best, *weight, rows.row(row), norm)
                                                 : first.token;
    });
  });
}

void Program::record_kv_write(std::shared_ptr<const Attention> layer) {
  record("RoPE and KV write", [this, layer] {
    const int heads = layer->kv_heads, parts = static_cast<int>(pieces_.size()) * heads;
    const int task_parts = row_count(false) < kRowsWorthSharing ? parts : 1;
    return spread(parts / task_parts, [&](int task, int) {
      for (int part = task * task_parts; part < (task + 1) * task_parts; ++part)
        isa_.store_kv(*layer, pieces_[part / heads], part % heads);
    });
  });
}

void Program::write_kv(const Handle& kv, const Program& other, const AttentionSpec& spec) {
  require_own(kv);
  const CacheSpec& theirs = other.cache_spec_;
  require(other.machine_ == machine_ && other.layers_.count(spec.layer),
          "the other program has no such layer on this machine");
  require(theirs.pages >= cache_spec_.pages &&
              theirs.rotary.size() / theirs.head_dim >= cache_spec_.rotary.size() / cache_spec_.head_dim,
          "the other program has fewer pages or positions");
  require(!kv->sampled && kv->rows.width == 2 * theirs.kv_heads * theirs.head_dim,
          "the write takes every token's keys and values");
  const auto writer = std::make_shared<Attention>(*other.layers_.at(spec.layer));
  writer->heads = 0;
  writer->key_norm = padded(spec.key_norm, theirs.head_dim);
  writer->qkv = kv->rows;
  record_kv_write(writer);
}

Program::Handle Program::attention(const Handle& qkv, AttentionSpec spec) {
  require_own(qkv);
  const int dim = cache_spec_.head_dim;
  require(!qkv->sampled && qkv->rows.width == (cache_spec_.heads + 2 * cache_spec_.kv_heads) * dim,
          "attention takes every token's queries, keys and values");
  require(spec.window > 0, "the window must be positive");
  require(!layers_.count(spec.layer), "this layer has its attention already");
  spec.query_norm = padded(std::move(spec.query_norm), dim);
  spec.key_norm = padded(std::move(spec.key_norm), dim);
  const Handle output = new_rows(cache_spec_.heads * dim, false);
  const auto layer = std::make_shared<Attention>(Attention{
      std::move(spec), cache_spec_.format, cache_spec_.heads, cache_spec_.kv_heads, dim,
      padded_head(cache_spec_.format, dim), cache_spec_.causal, nullptr,
      head_page_bytes(cache_spec_.format, dim), cache_spec_.rotary.data(), qkv->rows, output->rows});
  caches_.push_back(machine_->arena.allocate(layer->page_bytes * cache_spec_.kv_heads * cache_spec_.pages));
  layer->cache = caches_.back().get();
  layers_[layer->layer] = layer;
  record_kv_write(layer);
  record("attention", [this, layer] {
    const int tiles = static_cast<int>(tiles_.size());
    return spread(tiles, [&](int task, int) {
      isa_.attend(*layer, tiles_[task], tiles_[std::min(task + 1, tiles - 1)]);
    });
  });
  return output;
}

Program::Handle Program::sampled_rows(const Handle& input) {
  require_own(input);
  require(!input->sampled, "these rows are sampled already");
  const Handle output = new_rows(input->rows.width, true);
  record("sampled rows", [this, from = input->rows, to = output->rows] {
    for (int row = 0; row < row_count(true); ++row)
      std::copy_n(from.row(sampled_[row]), from.width, to.row(row));
    return 1;
  });
  return output;
}

void Program::commit_pages(int pages) {
  require(pages >= 0 && pages <= cache_spec_.pages, "a page lies outside the KV cache");
  const size_t bytes =
      head_page_bytes(cache_spec_.format, cache_spec_.head_dim) * cache_spec_.kv_heads * pages;
  std::lock_guard<std::mutex> lock(machine_->busy);
  spread(static_cast<int>(caches_.size()),
         [&](int layer, int) { std::memset(caches_[layer].get(), 0, bytes); });
}

void Program::plan_rows(const std::vector<ChunkRequest>& requests) {
  tokens_.clear(), sampled_.clear(), bans_.clear(), chunks_.clear();
  require(!requests.empty(), "a step needs a chunk");
  for (const auto& [tokens, start, pages, samples, bans] : requests) {
    require(!tokens.empty() && tokens_.size() + tokens.size() <= static_cast<size_t>(max_rows_),
            "a chunk is empty, or the step has more rows than the program");
    require(start >= 0 && (start + tokens.size()) * cache_spec_.head_dim <= cache_spec_.rotary.size(),
            "a position lies outside the RoPE table");
    require(start + tokens.size() <= pages.size() * kPageTokens, "a block table is too short for its tokens");
    require(samples >= 0 && samples <= static_cast<int>(tokens.size()), "a chunk samples rows that it lacks");
    for (int token : tokens)
      require(token >= 0 && token < vocabulary_, "a token lies outside the vocabulary");
    for (int page : pages) require(page >= 0 && page < cache_spec_.pages, "a page lies outside the KV cache");
    chunks_.push_back({row_count(false), static_cast<int>(tokens.size()), start, pages.data()});
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    for (int row = row_count(false) - samples; row < row_count(false); ++row)
      sampled_.push_back(row), bans_.push_back(bans);
  }
  constexpr size_t kApart = 64 / sizeof(Best);  // no two threads write to one cache line
  best_.assign(machine_->pool.threads() * (sampled_.size() + kApart), {});
}

void Program::plan_pieces() {
  pieces_.clear();
  for (const Chunk& chunk : chunks_) {
    for (int first = 0, tokens; first < chunk.tokens; first += tokens) {
      tokens = std::min(chunk.tokens - first, kPageTokens - (chunk.start + first) % kPageTokens);
      pieces_.push_back({&chunk, first, tokens});
    }
  }
}

// Returns the segments of all the tiles together.
int Program::cut_tiles(int tile_queries) {
  tiles_.clear();
  const int group = cache_spec_.heads / cache_spec_.kv_heads;
  int all_segments = 0;
  for (const Chunk& chunk : chunks_) {
    for (int kv_head = 0; kv_head < cache_spec_.kv_heads; ++kv_head) {
      for (int first = 0; first < chunk.tokens * group; first += tile_queries) {
        const int queries = std::min(tile_queries, chunk.tokens * group - first);
        const int last_position = chunk.start + (first + queries - 1) / group;
        const int last_key = cache_spec_.causal ? last_position : chunk.start + chunk.tokens - 1;
        const int segments = last_key / kSegmentTokens + 1;
        tiles_.push_back({&chunk, kv_head, queries, chunk.start + first / group, first % group, last_position,
                          last_key, 0, segments, nullptr, nullptr, segments});
        all_segments += segments;
      }
    }
  }
  return all_segments;
}

// Whole tiles read each key once, so they are cut finer only as far as the threads need: first by segment,
// then by query.
void Program::plan_attention() {
  const int threads = machine_->pool.threads();
  int tile_queries = isa_.tile_rows(cache_spec_.format);
  while (cut_tiles(tile_queries) < threads && tile_queries > 1) tile_queries /= 2;
  if (threads == 1 || tiles_.size() > finished_.size()) return;

  size_t partials = 0;
  for (const QueryTile& tile : tiles_) partials += static_cast<size_t>(tile.segments) * tile.queries;
  partials_.resize(std::max(partials_.size(), partials));
  Partial* free_partials = partials_.data();
  std::atomic<int>* finished = finished_.data();
  for (QueryTile tile : std::exchange(tiles_, {})) {
    tile.partials = std::exchange(free_partials, free_partials + tile.segments * tile.queries);
    tile.finished = finished++;
    for (int segment = 0; segment < tile.segments; ++segment) {
      tile.first_segment = segment;
      tile.end_segment = segment + 1;
      tiles_.push_back(tile);
    }
  }
}

std::vector<int> Program::run(const std::vector<ChunkRequest>& requests) {
  std::lock_guard<std::mutex> lock(machine_->busy);
  plan_rows(requests);
  plan_pieces();
  plan_attention();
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
