// Recording attention, and cutting a step's attention into tasks.
#include "program.h"

void Program::record_kv_write(std::shared_ptr<const Attention> layer) {
  record("RoPE and KV write", [this, layer] {
    const int heads = layer->kv_heads, parts = static_cast<int>(pieces_.size()) * heads;
    const int task_parts = row_count(false) < kRowsWorthSharing ? parts : 1;
    return spread(parts / task_parts, [&](int task, int) {
      for (int part = task * task_parts; part < (task + 1) * task_parts; ++part) {
        const int next = std::min(part + 1, parts - 1);
        isa_.store_kv(*layer, pieces_[part / heads], part % heads, pieces_[next / heads], next % heads);
      }
    });
  });
}

void Program::write_kv(const Handle& kv, const Program& other, const AttentionSpec& spec) {
  require_own(kv);
  const CacheGroup &theirs = other.cache_spec_.groups[0], &ours = cache_spec_.groups[0];
  require(other.machine_ == machine_ && other.layers_.count(spec.layer),
          "the other program has no such layer on this machine");
  require(theirs.pages >= ours.pages && theirs.positions() >= ours.positions(),
          "the other program has fewer pages or positions");
  require(!theirs.latent && other.cache_spec_.groups.size() == 1,
          "the other program's cache has latents or windows");
  require(!kv->sampled && kv->rows.width == 2 * theirs.kv_heads * theirs.head_dim,
          "the write takes every token's keys and values");
  const auto writer = std::make_shared<Attention>(*other.layers_.at(spec.layer));
  writer->key_norm = padded(spec.key_norm, theirs.head_dim);
  writer->kv = kv->rows;
  writer->long_rotary = writer->rotary;
  record_kv_write(writer);
}

Program::Handle Program::attention(const Handle& qkv, AttentionSpec spec) {
  require_own(qkv);
  const CacheGroup& group = cache_spec_.group_of(spec.layer);
  const int queries = group.heads * group.head_dim,
            kv = spec.shares_kv ? 0 : 2 * group.kv_heads * group.head_dim;
  require((spec.shares_kv || !qkv->sampled) && qkv->rows.width == queries + kv && !group.latent,
          "attention takes every token's queries, keys and values");
  return record_attention(std::move(spec), qkv, {}, {qkv->rows.data + queries, kv, qkv->rows.stride});
}

Program::Handle Program::latent_attention(const Handle& queries, const Handle& rotary_queries,
                                          const Handle& kv, AttentionSpec spec) {
  const CacheGroup& group = cache_spec_.group_of(spec.layer);
  const int heads = group.heads, latent = group.latent, dim = group.head_dim;
  for (const auto& [rows, width] :
       {std::pair{queries, heads * latent}, {rotary_queries, heads * (dim - latent)}, {kv, dim}}) {
    require_own(rows);
    require(!rows->sampled && rows->rows.width == width,
            "latent attention takes every token's queries and latent");
  }
  return record_attention(std::move(spec), queries, rotary_queries->rows, kv->rows);
}

Program::Handle Program::record_attention(AttentionSpec spec, const Handle& queries, Rows rotary_queries,
                                          Rows kv) {
  const CacheGroup& cache = cache_spec_.group_of(spec.layer);
  const KvFormat format = cache_spec_.format;
  const int value_dim = cache.latent ? cache.latent : cache.head_dim;
  require(spec.window > 0, "the window must be positive");
  require(spec.shares_kv || !layers_.count(spec.layer), "this layer has its attention already");
  require(!spec.shares_kv || layers_.count(spec.layer), "no earlier layer has the keys and values to share");
  require(spec.sinks.empty() || static_cast<int>(spec.sinks.size()) == cache.heads, "each head needs a sink");
  spec.query_norm = padded(std::move(spec.query_norm), value_dim);
  spec.key_norm = padded(std::move(spec.key_norm), value_dim);
  spec.value_norm = padded(std::move(spec.value_norm), value_dim);
  spec.sampled_only |= queries->sampled;
  const int padded_dim = padded_head(format, cache.head_dim);
  const std::vector<float> means = std::exchange(spec.query_means, {});
  require(means.empty() || static_cast<int>(means.size()) == cache.kv_heads * cache.head_dim,
          "each KV head needs a mean query");
  require(!spec.shares_kv || (means.empty() && layers_[spec.layer]->query_means.empty()),
          "shared keys cannot have a mean query");
  for (size_t at = 0; format == KvFormat::int8 && at < means.size(); at += cache.head_dim) {
    spec.query_means.insert(spec.query_means.end(), &means[at], means.data() + at + cache.head_dim);
    spec.query_means.resize(round_up<size_t>(spec.query_means.size(), padded_dim));
  }
  const size_t page_bytes = head_page_bytes(format, cache.head_dim, cache.latent);
  if (!spec.shares_kv) caches_.push_back(machine_->arena.allocate(page_bytes * cache.kv_heads * cache.pages));
  char* memory = spec.shares_kv ? layers_[spec.layer]->cache : caches_.back().get();
  const Handle output = new_rows(cache.heads * value_dim, queries->sampled);
  const auto layer = std::make_shared<Attention>(
      Attention{std::move(spec), format, cache.heads, cache.kv_heads, cache.head_dim, padded_dim,
                cache.latent, cache_spec_.causal, cache.table, memory, page_bytes, cache.rotary.data(),
                (cache.long_rotary.empty() ? cache.rotary : cache.long_rotary).data(), queries->rows,
                rotary_queries, kv, output->rows, queries->sampled ? &sampled_places_ : nullptr});
  if (!layer->shares_kv) record_kv_write(layers_[layer->layer] = layer);
  record("attention", [this, layer] {
    plan_attention(*layer);
    return spread(static_cast<int>(task_starts_.size()) - 1, [&](int task, int) {
      const size_t first = task_starts_[task], end = task_starts_[task + 1];
      isa_.attend(*layer, &tiles_[first], end - first, tiles_[std::min(end, tiles_.size() - 1)]);
    });
  });
  return output;
}

void Program::commit_pages(int pages) {
  require(pages >= 0 && pages <= cache_spec_.groups[0].pages, "a page lies outside the KV cache");
  std::vector<const Attention*> layers;
  for (const auto& [number, layer] : layers_)
    if (layer->table == 0) layers.push_back(layer.get());
  std::lock_guard<std::mutex> lock(machine_->busy);
  // All threads read one layer at a time, so each layer should lie on all of their NUMA nodes.
  for (const Attention* layer : layers) {
    const size_t bytes = layer->page_bytes * layer->kv_heads * pages;
    spread(divide_up(bytes, kHugePage), [&](int task, int) {
      std::memset(layer->cache + task * kHugePage, 0, std::min(kHugePage, bytes - task * kHugePage));
    });
  }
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
int Program::cut_tiles(const Attention& layer, int most_queries) {
  tiles_.clear();
  const int group = layer.group();
  int all_segments = 0;
  for (const Chunk& chunk : chunks_) {
    const int unread = layer.sampled_only ? chunk.tokens - chunk.read : 0;
    const int tile_queries =
        std::min(most_queries, isa_.tile_queries(layer.format, (chunk.tokens - unread) * group));
    for (int kv_head = 0; kv_head < layer.kv_heads; ++kv_head) {
      for (int first = unread * group; first < chunk.tokens * group; first += tile_queries) {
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

// Makes a tile of each segment.
void Program::split_tiles() {
  size_t partials = 0;
  for (const QueryTile& tile : tiles_) partials += static_cast<size_t>(tile.segments) * tile.queries;
  partials_.resize(std::max(partials_.size(), partials));
  Partial* free_partials = partials_.data();
  FinishedSegments* finished = finished_.data();
  for (QueryTile tile : std::exchange(tiles_, {})) {
    tile.partials = std::exchange(free_partials, free_partials + tile.segments * tile.queries);
    tile.finished = &finished++->count;
    for (int segment = 0; segment < tile.segments; ++segment) {
      tile.first_segment = segment;
      tile.end_segment = segment + 1;
      tiles_.push_back(tile);
    }
  }
}

// Whole tiles read each key once, so they are cut finer only as far as the threads need: first by segment,
// then by query. Many tiles are joined instead. Layers with the same heads share the
// plan.
void Program::plan_attention(const Attention& layer) {
  constexpr int kTasksPerThread = 16;
  const std::tuple kind = {layer.heads, layer.kv_heads, layer.sampled_only};
  if (std::exchange(tiled_for_, kind) == kind) return;
  const int threads = machine_->pool.threads();
  const int full = isa_.tile_queries(layer.format, 1), in_prefill = isa_.tile_queries(layer.format, full + 1);
  int most_queries = full;
  while (cut_tiles(layer, most_queries) < threads && most_queries > 1) most_queries /= 2;
  if (threads > 1 && tiles_.size() <= finished_.size()) split_tiles();

  const int tiles = static_cast<int>(tiles_.size());
  const int most = std::min(tiles / (kTasksPerThread * threads), kMostTaskTiles * full / in_prefill);
  task_starts_.clear();
  for (int at = 0, first = 0; at < tiles; ++at) {
    const QueryTile &tile = tiles_[at], &leader = tiles_[first];
    const bool joins = at > first && at - first < most && !tile.partials && tile.chunk == leader.chunk &&
                       tile.kv_head == leader.kv_head;
    if (!joins) task_starts_.push_back(first = at);
  }
  task_starts_.push_back(tiles);
}
