// Paged grouped-query attention. Prefill and decode share this one kernel, and a query's arithmetic depends
// only on its position: that is what keeps tokens independent of batching, chunking and threads.

INLINE void copy_head(const float* head, int dim, int padded_dim, float* out) {
  int i = 0;
  for (; i + kLanes <= dim; i += kLanes) store(out + i, load<Floats>(head + i));
  for (; i < padded_dim; ++i) out[i] = i < dim ? head[i] : 0;
}

// Copies a head into `out`, padded with zeros, after its norm (if any) and RoPE. Of a head with a latent,
// the norm takes that and RoPE the rest.
INLINE void position_head(const Attention& attention, const float* head, const Norm& norm, int position,
                          float* __restrict out) {
  const int latent = attention.latent, dim = attention.head_dim - latent, half = dim / 2;
  alignas(64) float normed[kMaxHeadDim];
  if (!norm.gain.empty()) {
    const int count = attention.value_dim();
    copy_head(head, count, attention.padded_dim, normed);
    const float factor = inverse_rms(normed, count, norm.epsilon);
    for (int i = 0; i < count; ++i) normed[i] = normed[i] * factor * norm.gain[i];
    std::copy(head + count, head + attention.head_dim, normed + count);
    head = normed;
  }
  if (latent) out = std::copy_n(head, latent, out), head += latent;
  const float *cosines = attention.rotary + static_cast<size_t>(position) * dim, *sines = cosines + half;
  int i = 0;
  for (; i + kLanes <= half; i += kLanes) {
    const Floats low = load<Floats>(head + i), high = load<Floats>(head + half + i);
    const Floats cosine = load<Floats>(cosines + i), sine = load<Floats>(sines + i);
    store(out + i, low * cosine - high * sine);
    store(out + half + i, high * cosine + low * sine);
  }
  for (; i < half; ++i) {
    out[i] = head[i] * cosines[i] - head[half + i] * sines[i];
    out[half + i] = head[half + i] * cosines[i] + head[i] * sines[i];
  }
  std::fill(out + dim, out + attention.padded_dim - latent, 0.f);
}

// The format in which softmax's weights meet the values. Eight bits would round away the many small weights.
template <class F>
using ValueFormat = std::conditional_t<F::kPerWord == 4, Int16, F>;

// The size of a page's keys, and of its values.
template <class F>
INLINE size_t keys_bytes(const Attention& attention) {
  return static_cast<size_t>(attention.padded_dim) * (kPageTokens * 4 / F::kPerWord);
}

template <class F>
INLINE PageScales& page_scales(const Attention& attention, char* page) {
  return *reinterpret_cast<PageScales*>(page + 2 * keys_bytes<F>(attention));
}

template <class F>
INLINE char* key_column(const Attention& attention, char* page, int slot) {
  return page + slot / kPanel * (attention.padded_dim / F::kPerWord) * kStepBytes + slot % kPanel * 4;
}

template <class F>
INLINE char* value_words(const Attention& attention, char* page, int slot, int dim) {
  return page + keys_bytes<F>(attention) + (dim / kPanel * kPageTokens + slot) / F::kPerWord * kStepBytes +
         dim % kPanel * 4;
}

// A key is spread over a cache line per word, none of them in cache. Asked for together, they arrive
// together.
template <class F>
INLINE void prefetch_slot(const Attention& attention, char* page, int slot) {
  const int words = attention.padded_dim / F::kPerWord;
  char* column = key_column<F>(attention, page, slot);
  for (int word = 0; word < words; ++word) __builtin_prefetch(column + word * kStepBytes, 1);
  if (attention.latent) return;
  for (int dim = 0; dim < attention.padded_dim; dim += kLanes)
    __builtin_prefetch(value_words<F>(attention, page, slot, dim), 1);
  for (size_t at = 2 * keys_bytes<F>(attention); at < attention.page_bytes; at += 4 * kPageTokens)
    __builtin_prefetch(page + at + 4 * slot, 1);
}

template <class F>
void store_kv_as(const Attention& attention, const PagePiece& piece, int kv_head) {
  constexpr int kBits = 32 / F::kPerWord;
  const Chunk& chunk = *piece.chunk;
  const int dim = attention.head_dim, padded_dim = attention.padded_dim, words = padded_dim / F::kPerWord;
  const int first_position = chunk.start + piece.first_token;
  char* page = attention.page(chunk, first_position / kPageTokens, kv_head);
  prefetch_slot<F>(attention, page, first_position % kPageTokens);
  for (int token = piece.first_token; token < piece.first_token + piece.tokens; ++token) {
    const int position = chunk.start + token, slot = position % kPageTokens;
    const float* source = attention.kv.row(chunk.first_row + token) + kv_head * dim;
    if (token + 1 < piece.first_token + piece.tokens) {
      for (int i = 0; i < dim; i += 16) {
        __builtin_prefetch(source + attention.kv.stride + i);
        __builtin_prefetch(source + attention.kv.stride + attention.kv_heads * dim + i);
      }
    }
    alignas(64) float key[kMaxHeadDim], value[kMaxHeadDim];
    position_head(attention, source, attention.key_norm, position, key);
    const Narrowed narrowed = narrow<F::kPerWord>(key, padded_dim);
    char* column = key_column<F>(attention, page, slot);
    for (int word = 0; word < words; ++word) std::memcpy(column + word * kStepBytes, key + word, 4);
    if (attention.latent) continue;

    copy_head(source + attention.kv_heads * dim, dim, padded_dim, value);
    float steps = 1;
    if constexpr (F::kPerWord == 4) {
      const Quantiser quantiser(rotate(value, nullptr, padded_dim, value));
      PageScales& scales = page_scales<F>(attention, page);
      scales.keys[slot] = narrowed.scale;
      scales.key_sums[slot] = narrowed.sum;
      scales.log_values[slot] = std::log2(quantiser.scale);
      scales.inverse_values[slot] = 1 / quantiser.scale;
      steps = quantiser.steps;
    }
    // A word holds one dimension of consecutive tokens. The first of them clears what the page held before.
    const int shift = slot % F::kPerWord * kBits;
    for (int i = 0; i < padded_dim; i += kLanes) {
      char* to = value_words<F>(attention, page, slot, i);
      const Floats x = load<Floats>(value + i);
      const Words bits = kBits == 8    ? (Words)(x * steps + kRounder) & 0xff
                         : kBits == 16 ? round_to_bfloat16(x) >> 16
                                       : (Words)x;
      store(to, shift ? (load<Words>(to) & ((1u << shift) - 1)) | bits << shift : bits);
    }
  }
}

INLINE float exact_power_of_two(float exponent) {
  const uint32_t bits = exponent > -127 ? static_cast<uint32_t>(static_cast<int>(exponent) + 127) << 23 : 0;
  return load<float>(&bits);
}

// `part` holds its values as the tile left them.
template <class V>
INLINE void merge(Partial& into, const Partial& part, int padded_dim) {
  if (part.exponent == kMinusInfinity) return;
  if (into.exponent == kMinusInfinity) {
    store(into.sums, load<Floats>(part.sums));
    for (int i = 0; i < padded_dim; i += kLanes)
      store(into.values + i, V::total(load<typename V::Sum>(part.values + i), Ints{}));
    into.exponent = part.exponent;
    return;
  }
  const float exponent = std::max(into.exponent, part.exponent);
  const Floats old_weight = splat(exact_power_of_two(into.exponent - exponent));
  const float new_weight = exact_power_of_two(part.exponent - exponent);
  store(into.sums, multiply_add(load<Floats>(into.sums), old_weight, load<Floats>(part.sums) * new_weight));
  for (int i = 0; i < padded_dim; i += kLanes)
    store(into.values + i,
          multiply_add(load<Floats>(into.values + i), old_weight,
                       V::total(load<typename V::Sum>(part.values + i), Ints{}) * new_weight));
  into.exponent = exponent;
}

// A tile of queries, ready to meet keys.
template <class F>
struct Queries {
  alignas(64) typename F::Value values[F::kRows * kMaxHeadDim];
  float scales[F::kRows];  // int8 only
  int last_keys[F::kRows];
  int count;
};

// The pages of a task that any of its queries can see, as places in the block table.
struct PageRange {
  int first, end;
};

INLINE PageRange visible_pages(const Attention& attention, const QueryTile& tile) {
  const int oldest =
      std::max(tile.first_position + 1 - attention.window, tile.first_segment * kSegmentTokens);
  return {oldest / kPageTokens, std::min(tile.last_key / kPageTokens + 1, tile.end_segment * kSegmentPages)};
}

struct Segment {
  char* pages[kSegmentPages];
  const char* ahead[kSegmentPages];  // for each page, the one that this thread reads a segment later
  int count, first_key;
};

INLINE Segment find_segment(const Attention& attention, const QueryTile& tile, const QueryTile& next,
                            int index) {
  const PageRange own = visible_pages(attention, tile), upcoming = visible_pages(attention, next);
  const int first = std::max(own.first, index * kSegmentPages);
  Segment segment = {{}, {}, std::min(own.end, (index + 1) * kSegmentPages) - first, first * kPageTokens};
  for (int i = 0; i < segment.count; ++i) {
    const int later = first + i + kSegmentPages,
              in_next = std::min(upcoming.first + later - own.end, upcoming.end - 1);
    segment.pages[i] = attention.page(*tile.chunk, first + i, tile.kv_head);
    segment.ahead[i] = later < own.end ? attention.page(*tile.chunk, later, tile.kv_head)
                                       : attention.page(*next.chunk, in_next, next.kv_head);
  }
  return segment;
}

// Turns a query's products with the keys into scores, in place, and returns a whole number that none exceeds.
template <class F>
INLINE float mask_scores(const Attention& attention, const Segment& segment, int last_key, float query_scale,
                         float* scores) {
  const int end = last_key + 1 - segment.first_key, first = std::max(end - attention.window, 0);
  Floats largest[2] = {splat(kMinusInfinity), splat(kMinusInfinity)};
  for (int page = 0, key = 0; page < segment.count; ++page) {
    const bool edge = key < first || key + kPageTokens > end;
    UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes, key += kLanes) {
      Floats x = load<Floats>(scores + key);
      if constexpr (F::kPerWord == 4) {
        const PageScales& scales = page_scales<F>(attention, segment.pages[page]);
        x = multiply_add(F::total((typename F::Sum)x, load<Ints>(scales.key_sums + slot)),
                         load<Floats>(scales.keys + slot) * query_scale,
                         load<Floats>(scales.log_values + slot));
      }
      if (edge) {
        const Words past_first = (Words)(lane_numbers(kEachLane) + (key - first));
        x = past_first < static_cast<uint32_t>(std::max(end - first, 0)) ? x : splat(kMinusInfinity);
      }
      if (edge || F::kPerWord == 4) store(scores + key, x);
      largest[slot / kLanes % 2] = maximum(largest[slot / kLanes % 2], x);
    }
  }
  return std::ceil(max_lanes(maximum(largest[0], largest[1])));
}

template <class F>
constexpr int kWeightBits = F::kPerWord == 4 ? 14 : 0;

// The weights of the values, 2^(score - exponent), and the sums that will normalise them.
template <class F>
INLINE void weigh(const Attention& attention, const Segment& segment, const float* scores,
                  typename ValueFormat<F>::Value* weights, Partial& part) {
  const float shift = part.exponent == kMinusInfinity ? 0 : part.exponent - kWeightBits<F>;
  Floats sums[2] = {};
  for (int page = 0; page < segment.count; ++page, scores += kPageTokens, weights += F::kRows * kBlock) {
    UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      const Floats weight = power_of_two<F::kPerWord == 1>(load<Floats>(scores + slot) - shift);
      ValueFormat<F>::put(weights + slot, weight);
      Floats& sum = sums[slot / kLanes % 2];
      if constexpr (F::kPerWord == 4)
        sum = multiply_add(
            weight, load<Floats>(page_scales<F>(attention, segment.pages[page]).inverse_values + slot), sum);
      else
        sum += weight;
    }
  }
  store(part.sums, sums[0] + sums[1]);
}

// Lays a panel of a page's latent dimensions, from `dim` on, out as values. Latents are never int8.
template <class F>
INLINE void turn_latents(const Attention& attention, char* page, int dim, char* values) {
  for (int slot = 0; slot < kPageTokens; slot += F::kPerWord, values += kStepBytes) {
    const char* keys = key_column<F>(attention, page, slot) + dim / F::kPerWord * kStepBytes;
    UNROLL for (int i = 0; i < kPanel; i += F::kPerWord, keys += kStepBytes) {
      if constexpr (F::kPerWord == 1) {
        std::memcpy(values + 4 * i, keys, 4);
      } else {
        using Square = uint16_t __attribute__((vector_size(8)));  // two dimensions of two tokens
        const Square square = load<Square>(keys);
        store(values + 4 * i, Square{square[0], square[2], square[1], square[3]});
      }
    }
  }
}

// Attention of a tile's queries over one segment. Decode is bound by memory, so all the while it prefetches
// the same parts of the pages ahead.
template <class F>
INLINE void attend_segment(const Attention& attention, const Queries<F>& queries, const Segment& segment,
                           Partial* parts) {
  using V = ValueFormat<F>;
  static_assert(V::kRows == F::kRows);
  const size_t half = keys_bytes<F>(attention);

  alignas(64) float scores[F::kRows][kSegmentTokens];
  for (int key = 0; key < segment.count * kPageTokens; key += kPanel) {
    const size_t offset = key % kPageTokens * (half / kPageTokens);
    const Span span = {segment.pages[key / kPageTokens] + offset, segment.ahead[key / kPageTokens] + offset};
    multiply_rows<F>(
        queries.count, queries.values,
        {&span, 1, attention.padded_dim / kBlock, kStepBytes, &scores[0][key], kSegmentTokens / kLanes});
  }

  // Two loops, so that one query's search for its maximum overlaps the next one's.
  alignas(64) typename V::Value weights[F::kRows * kSegmentTokens];
  for (int query = 0; query < queries.count; ++query) {
    for (int page = query; page < segment.count; page += queries.count)
      for (size_t at = 2 * half; at < attention.page_bytes; at += 64)
        prefetch_to_l2(segment.ahead[page] + at);
    parts[query].exponent =
        mask_scores<F>(attention, segment, queries.last_keys[query], queries.scales[query], scores[query]);
  }
  for (int query = 0; query < queries.count; ++query) {
    weigh<F>(attention, segment, scores[query], weights + tile_offset<V>(query, 0), parts[query]);
  }

  alignas(64) char turned[kSegmentPages][kPageTokens * kStepBytes / F::kPerWord];
  for (int dim = 0, end = attention.padded_values(); dim < end; dim += kPanel) {
    const size_t offset = half + dim * (kPageTokens * 4 / F::kPerWord);
    Span spans[kSegmentPages];
    for (int page = 0; page < segment.count; ++page) {
      spans[page] = {segment.pages[page] + offset, segment.ahead[page] + offset};
      if (F::kPerWord == 4 || !attention.latent) continue;
      turn_latents<F>(attention, segment.pages[page], dim, turned[page]);
      spans[page] = {turned[page], turned[page]};
    }
    multiply_rows<V>(
        queries.count, weights,
        {spans, segment.count, 1, kStepBytes, parts[0].values + dim, sizeof(Partial) / sizeof(Floats)});
  }
}

template <class F>
INLINE void put_query(const Attention& attention, int row, int number, int position, Queries<F>& queries) {
  const int query = queries.count++, padded_dim = attention.padded_dim;
  alignas(64) float head[kMaxHeadDim], joined[kMaxHeadDim];
  const float* source = attention.queries.row(row) + number * attention.value_dim();
  if (const int latent = attention.latent) {
    const int rotary = attention.head_dim - latent;
    std::copy_n(attention.rotary_queries.row(row) + number * rotary, rotary,
                std::copy_n(source, latent, joined));
    source = joined;
  }
  position_head(attention, source, attention.query_norm, position, head);
  float factor =
      attention.scale ? kLog2E * attention.scale : kLog2E / std::sqrt(static_cast<float>(attention.head_dim));
  queries.scales[query] = factor;
  if constexpr (F::kPerWord == 4) {
    const Quantiser quantiser(rotate(head, nullptr, padded_dim, head), input_steps<F>(padded_dim));
    queries.scales[query] *= quantiser.scale;
    factor = quantiser.steps;
  }
  for (int i = 0; i < padded_dim; i += kLanes)
    F::put(queries.values + tile_offset<F>(query, i), load<Floats>(head + i) * factor);
}

template <class F>
INLINE void write_head(const Attention& attention, Partial& total, int number, float* out) {
  float sum = NAN;  // only scores that are not numbers leave nothing merged
  if (total.exponent != kMinusInfinity) sum = sum_lanes(load<Floats>(total.sums));
  if (!attention.sinks.empty())
    sum += std::exp2(attention.sinks[number] * kLog2E - total.exponent + kWeightBits<F>);
  float factor = 1 / sum;
  if constexpr (F::kPerWord == 4) {
    rotate(total.values, nullptr, attention.padded_dim, total.values);
    factor /= kRotationGain;
  }
  const int dim = attention.value_dim();
  int i = 0;
  for (; i + kLanes <= dim; i += kLanes) store(out + i, load<Floats>(total.values + i) * factor);
  for (; i < dim; ++i) out[i] = total.values[i] * factor;
}

template <class F>
void attend_as(const Attention& attention, const QueryTile& tile, const QueryTile& next) {
  using V = ValueFormat<F>;
  const int group = attention.group(), dim = attention.value_dim(), padded_dim = attention.padded_values();
  Queries<F> queries;
  queries.count = 0;
  float* outputs[F::kRows];
  int heads[F::kRows];
  Partial totals[F::kRows], parts[F::kRows];
  for (int query = 0, position = tile.first_position, head = tile.first_head; query < tile.queries; ++query) {
    const int row = tile.chunk->first_row + position - tile.chunk->start;
    heads[query] = tile.kv_head * group + head;
    put_query<F>(attention, row, heads[query], position, queries);
    queries.last_keys[query] = attention.causal ? position : tile.last_key;
    outputs[query] = attention.output.row(row) + heads[query] * dim;
    for (int i = 0; i < dim; i += 16) __builtin_prefetch(outputs[query] + i, 1);
    totals[query].exponent = kMinusInfinity;
    if (++head == group) head = 0, ++position;
  }
  const float* next_queries =
      attention.queries.row(next.chunk->first_row + next.first_position - next.chunk->start);
  next_queries += next.kv_head * group * dim;
  for (int token = 0; token <= next.last_position - next.first_position; ++token)
    for (int i = 0; i < std::min(group, F::kRows) * dim; i += 16)
      __builtin_prefetch(next_queries + token * attention.queries.stride + i);

  for (int index = tile.first_segment; index < tile.end_segment; ++index) {
    const Segment segment = find_segment(attention, tile, next, index);
    Partial* out = tile.partials ? tile.partials + index * tile.queries : parts;
    if (segment.count > 0) attend_segment<F>(attention, queries, segment, out);
    for (int query = 0; query < tile.queries; ++query) {
      if (segment.count <= 0) out[query].exponent = kMinusInfinity;
      if (!tile.partials) merge<V>(totals[query], out[query], padded_dim);
    }
  }

  if (tile.partials) {
    if (tile.finished->fetch_add(1, std::memory_order_acq_rel) + 1 < tile.segments) return;
    tile.finished->store(0, std::memory_order_relaxed);  // for the next layer
    for (int i = 0; i < tile.segments * tile.queries; ++i)
      merge<V>(totals[i % tile.queries], tile.partials[i], padded_dim);
  }
  for (int query = 0; query < tile.queries; ++query)
    write_head<F>(attention, totals[query], heads[query], outputs[query]);
}

#define FOR_KV_FORMAT(format, function, ...)                        \
  (format == KvFormat::int8       ? function<Int8>(__VA_ARGS__)     \
   : format == KvFormat::bfloat16 ? function<BFloat16>(__VA_ARGS__) \
                                  : function<Float32>(__VA_ARGS__))

int tile_queries(KvFormat format) {
  return format == KvFormat::int8       ? Int8::kRows
         : format == KvFormat::bfloat16 ? BFloat16::kRows
                                        : Float32::kRows;
}

void store_kv(const Attention& attention, const PagePiece& piece, int kv_head) {
  FOR_KV_FORMAT(attention.format, store_kv_as, attention, piece, kv_head);
}

void attend(const Attention& attention, const QueryTile& tile, const QueryTile& next) {
  FOR_KV_FORMAT(attention.format, attend_as, attention, tile, next);
}
