// Paged grouped-query attention. Prefill and decode share this one kernel, and a query's arithmetic depends
// only on its position: that is what keeps tokens independent of batching, chunking and threads.

INLINE void copy_head(const float* head, int dim, int padded_dim, float* out) {
  int i = 0;
  for (; i + kLanes <= dim; i += kLanes) store(out + i, load<Floats>(head + i));
  for (; i < padded_dim; ++i) out[i] = i < dim ? head[i] : 0;
}

INLINE void normalise_head(float* head, int dim, const Norm& norm) {
  const float factor = inverse_rms(head, dim, norm.epsilon), *gain = norm.gain.data();
  for (int i = 0; i < dim; i += kLanes)
    store(head + i, load<Floats>(head + i) * factor * load<Floats>(gain + i));
}

// Copies a head into `out`, padded with zeros, after its norm (if any) and RoPE. Of a head with a latent,
// the norm takes that and RoPE the rest.
INLINE void position_head(const Attention& attention, const float* head, const Norm& norm,
                          const float* cosines, float* __restrict out) {
  const int latent = attention.latent, dim = attention.head_dim - latent, half = dim / 2;
  alignas(64) float normed[kMaxHeadDim];
  if (!norm.gain.empty()) {
    const int count = attention.value_dim();
    copy_head(head, count, attention.padded_dim, normed);
    normalise_head(normed, count, norm);
    std::copy(head + count, head + attention.head_dim, normed + count);
    head = normed;
  }
  if (latent) out = std::copy_n(head, latent, out), head += latent;
  const float* sines = cosines + half;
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

// What a query's product with a key is multiplied by, to give a power of two.
INLINE float score_factor(const Attention& attention) {
  return attention.scale ? kLog2E * attention.scale
                         : kLog2E / std::sqrt(static_cast<float>(attention.head_dim));
}

// Softmax's weights in a format of unsigned bytes. They are never negative, so they need no offset.
template <class F>
struct WithoutOffset : F {
  static INLINE void put(typename F::Value* to, Floats values) { put_bytes(to, values); }
};
template <class F>
constexpr int kRegisterRows<WithoutOffset<F>> = kRegisterRows<F>;

// The formats in which softmax's weights meet the values. With int8 values the weights are whole numbers of
// 14 bits. Where bytes are faster, a query's far segments get 8 bits: all but the first and the latest.
template <class F>
using NearFormat =
    std::conditional_t<F::kPerWord == 4, std::conditional_t<kIntoL1<F>, IntoL1<Int16>, Int16>, F>;
template <class F>
using FarFormat =
    std::conditional_t<std::is_same_v<typename F::Value, uint8_t>, WithoutOffset<F>, NearFormat<F>>;
constexpr int kNearTokens = 64;  // a segment with any of these latest keys is near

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
  const float *query_mean = attention.query_mean(kv_head), factor = score_factor(attention);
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
    position_head(attention, source, attention.key_norm, attention.angles(chunk, position), key);
    Floats mean_score = {};  // queries are rounded without their mean, which meets the exact key here
    for (int i = 0; query_mean && i < padded_dim; i += kLanes)
      mean_score = multiply_add(load<Floats>(key + i), load<Floats>(query_mean + i), mean_score);
    const Narrowed narrowed = narrow<F::kPerWord>(key, padded_dim);
    char* column = key_column<F>(attention, page, slot);
    for (int word = 0; word < words; ++word) std::memcpy(column + word * kStepBytes, key + word, 4);
    if (attention.latent) continue;

    copy_head(source + attention.kv_heads * dim, dim, padded_dim, value);
    if (!attention.value_norm.gain.empty()) normalise_head(value, dim, attention.value_norm);
    float steps = 1;
    if constexpr (F::kPerWord == 4) {
      const Quantiser quantiser(rotate(value, nullptr, padded_dim, value));
      PageScales& scales = page_scales<F>(attention, page);
      scales.keys[slot] = narrowed.scale;
      scales.key_offsets[slot] = F::total(typename F::Sum{}, narrowed.sum - Ints{})[0] * narrowed.scale;
      scales.log_values[slot] = std::log2(quantiser.scale) + sum_lanes(mean_score) * factor;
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

// `part` holds its values as the tile left them.
template <class V>
INLINE void merge(Partial& total, const Partial& part, int padded_dim) {
  constexpr float kSlack = 16;  // floats have room to spare, so a total is seldom rescaled
  if (part.exponent == kMinusInfinity) return;
  if (total.exponent == kMinusInfinity) {
    total.exponent = part.exponent;
    store(total.sums, load<Floats>(part.sums));
    for (int i = 0; i < padded_dim; i += kLanes)
      store(total.values + i, V::total(load<typename V::Sum>(part.values + i), Ints{}));
    return;
  }
  if (part.exponent > total.exponent + kSlack) {
    const Floats factor = power_of_two<true>(splat(total.exponent - part.exponent));
    total.exponent = part.exponent;
    store(total.sums, load<Floats>(total.sums) * factor);
    for (int i = 0; i < padded_dim; i += kLanes)
      store(total.values + i, load<Floats>(total.values + i) * factor);
  }
  const Floats factor = power_of_two<V::kPerWord == 1>(splat(part.exponent) - total.exponent);
  store(total.sums, multiply_add(load<Floats>(part.sums), factor, load<Floats>(total.sums)));
  for (int dim = 0; dim < padded_dim; dim += kPanel) {
    UNROLL for (int i = 0; i < kPanel; i += kLanes) {
      const Floats values = V::total(load<typename V::Sum>(part.values + dim + i), Ints{});
      store(total.values + dim + i, multiply_add(values, factor, load<Floats>(total.values + dim + i)));
    }
  }
}

// A tile of queries, ready to meet keys.
template <class F>
struct Queries {
  alignas(64) typename F::Value values[F::kRows * kMaxHeadDim];
  float scales[F::kRows];  // int8 only
  int last_keys[F::kRows], heads[F::kRows];
  float* outputs[F::kRows];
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

// The task's `count` tiles share out the prefetching, and this is for the one at `place`.
INLINE Segment find_segment(const Attention& attention, const QueryTile& tile, const QueryTile& next,
                            int index, int place, int count) {
  const PageRange own = visible_pages(attention, tile), upcoming = visible_pages(attention, next);
  const int first = std::max(own.first, index * kSegmentPages);
  Segment segment = {{}, {}, std::min(own.end, (index + 1) * kSegmentPages) - first, first * kPageTokens};
  for (int i = 0; i < segment.count; ++i)
    segment.ahead[i] = segment.pages[i] = attention.page(*tile.chunk, first + i, tile.kv_head);
  for (int i = place; i < segment.count; i += count) {
    const int later = first + i + kSegmentPages,
              in_next = std::min(upcoming.first + later - own.end, upcoming.end - 1);
    segment.ahead[i] = later < own.end ? attention.page(*tile.chunk, later, tile.kv_head)
                                       : attention.page(*next.chunk, in_next, next.kv_head);
  }
  return segment;
}

template <class F>
INLINE bool is_far(const Segment& segment, int last_key) {
  const int index = segment.first_key / kSegmentTokens;
  return !std::is_same_v<FarFormat<F>, NearFormat<F>> && index > 0 &&
         (index + 1) * kSegmentTokens + kNearTokens <= last_key;
}

// Turns the products with the keys into scores, in place, and gives each part its largest as the exponent.
// At an `Edge`, some of the queries do not see the whole segment.
template <class F, bool Edge>
INLINE void score(const Attention& attention, const Queries<F>& queries, const Segment& segment,
                  const PageScales* const* scales, float (*scores)[kSegmentTokens], Partial* parts) {
  const int pages = Edge ? segment.count : kSegmentPages;
  const uint32_t window = attention.window;
  const int common_first = queries.last_keys[queries.count - 1] + 1 - attention.window - segment.first_key,
            common_end = queries.last_keys[0] + 1 - segment.first_key;  // of the keys that all queries see
  Floats all_largest[F::kRows];
  for (int query = 0, count = queries.count; query < count; ++query) {
    const Floats query_scale = splat(queries.scales[query]);
    const Ints ages = queries.last_keys[query] - segment.first_key - lane_numbers(kEachLane);
    Floats largest[2] = {};
    UNROLL for (int page = 0; page < kSegmentPages; ++page) {
      if (page == pages) break;
      const bool masked =
          Edge && (page * kPageTokens < common_first || (page + 1) * kPageTokens > common_end);
      UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) {
        const int key = page * kPageTokens + slot;
        Floats x = load<Floats>(scores[query] + key), &own_largest = largest[slot / kLanes % 2];
        if constexpr (F::kPerWord == 4) {
          x = multiply_add(F::total((typename F::Sum)x, Ints{}), load<Floats>(scales[page]->keys + slot),
                           load<Floats>(scales[page]->key_offsets + slot));
          x = multiply_add(x, query_scale, load<Floats>(scales[page]->log_values + slot));
        }
        if (masked) x = (Words)(ages - key) < window ? x : splat(kMinusInfinity);
        if (masked || F::kPerWord == 4) store(scores[query] + key, x);
        own_largest = key < kPanel ? x : maximum(own_largest, x);
      }
    }
    all_largest[query] = maximum(largest[0], largest[1]);
  }
  // A loop of its own, so that one query's search for its maximum overlaps the next one's.
  for (int query = 0; query < queries.count; ++query) parts[query].exponent = max_lanes(all_largest[query]);
}

// The weights of the values, and the sums that will normalise them.
template <class F, class V, bool Edge>
INLINE void weigh(const Queries<F>& queries, const Segment& segment, const PageScales* const* scales,
                  const float (*scores)[kSegmentTokens], typename V::Value* weights, Partial* parts,
                  size_t scales_offset) {
  const int pages = Edge ? segment.count : kSegmentPages;
  for (int query = 0, count = queries.count; query < count; ++query) {
    Partial& part = parts[query];
    const bool far = sizeof *weights == 1 || is_far<F>(segment, queries.last_keys[query]);
    const float steps = far ? 255 : 1 << 14;
    const Floats largest = splat(Edge && part.exponent == kMinusInfinity ? 0 : part.exponent);
    Floats sums[2] = {};
    UNROLL for (int page = 0; page < kSegmentPages; ++page) {
      if (page == pages) break;
      UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) {
        const Floats x = load<Floats>(scores[query] + page * kPageTokens + slot) - largest;
        if (kIntoL1<F> && query == std::min(page, count - 1)) {  // memory would be idle meanwhile
          const char* ahead = segment.ahead[page] + scales_offset + slot * sizeof(PageScales) / kPageTokens;
          UNROLL for (size_t at = 0; at < kLanes * sizeof(PageScales) / kPageTokens; at += 64)
              prefetch_for<F>(ahead + at);
        }
        Floats weight, &sum = sums[slot / kLanes % 2];
        if constexpr (F::kPerWord == 4) {
          // 2^x to 0.2%, which is far less than int8 scores are off by. The largest rounds to at most 255.
          const Exponent exponent = split_exponent(x);
          weight = multiply_add(splat(0.337189f * steps), exponent.fraction, splat(0.657636f * steps));
          weight =
              shift_exponent(multiply_add(weight, exponent.fraction, splat(1.001724f * steps)), exponent);
          sum = multiply_add(weight, load<Floats>(scales[page]->inverse_values + slot), sum);
        } else {
          sum += weight = power_of_two<F::kPerWord == 1>(x);
        }
        V::put(weights + tile_offset<V>(query, page * kPageTokens + slot), weight);
      }
    }
    store(part.sums, sums[0] + sums[1]);
    if (F::kPerWord == 4) part.exponent -= far ? std::log2(255.f) : 14;
  }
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

// Softmax's weights times the values. Sums of whole numbers are exact, so `V` does not change them.
template <class F, class V, bool Edge>
void add_values(const Attention& attention, const Queries<F>& queries, const Segment& segment,
                float (*scores)[kSegmentTokens], Partial* parts) {
  static_assert(V::kRows == F::kRows);
  const size_t half = keys_bytes<F>(attention);
  alignas(64) typename V::Value weights[F::kRows * kSegmentTokens];
  const PageScales* scales[kSegmentPages] = {};
  for (int page = 0; page < segment.count && F::kPerWord == 4; ++page)
    scales[page] = &page_scales<F>(attention, segment.pages[page]);
  score<F, Edge>(attention, queries, segment, scales, scores, parts);
  weigh<F, V, Edge>(queries, segment, scales, scores, weights, parts, 2 * half);

  alignas(64) char turned[kSegmentPages][kPageTokens * kStepBytes / F::kPerWord];
  for (int dim = 0, end = attention.padded_values(); dim < end; dim += kPanel) {
    const size_t offset = half + dim * (kPageTokens * 4 / F::kPerWord);
    Span spans[kSegmentPages];
    for (int page = 0; page < segment.count; ++page) {
      spans[page] = {segment.pages[page] + offset, segment.ahead[page] + offset - (kIntoL1<F> ? half : 0)};
      if (F::kPerWord == 4 || !attention.latent) continue;
      turn_latents<F>(attention, segment.pages[page], dim, turned[page]);
      spans[page] = {turned[page], turned[page]};
    }
    multiply_rows<V>(
        queries.count, weights,
        {spans, segment.count, 1, kStepBytes, parts[0].values + dim, sizeof(Partial) / sizeof(Floats)});
  }
}

// Attention of a tile's queries over one segment. Decode is bound by memory, so all the while it prefetches
// the same parts of the pages ahead. L1 has room only for half as far: the values with the keys, and the next
// keys with the values.
template <class F>
INLINE void attend_segment(const Attention& attention, const Queries<F>& queries, const Segment& segment,
                           Partial* parts) {
  const size_t half = keys_bytes<F>(attention);
  alignas(64) float products[F::kRows][kSegmentTokens];
  for (int key = 0; key < segment.count * kPageTokens; key += kPanel) {
    const char *page = segment.pages[key / kPageTokens], *ahead = segment.ahead[key / kPageTokens];
    const size_t offset = key % kPageTokens * (half / kPageTokens);
    const Span span = {page + offset, (kIntoL1<F> ? page + half : ahead) + offset};
    multiply_rows<F>(
        queries.count, queries.values,
        {&span, 1, attention.padded_dim / kBlock, kStepBytes, &products[0][key], kSegmentTokens / kLanes});
    if (F::kPerWord == 4 && !kIntoL1<F> && !offset) {
      UNROLL for (size_t at = 0; at < sizeof(PageScales); at += 64) prefetch_to_l2(ahead + 2 * half + at);
    }
  }
  const bool edge = queries.last_keys[0] + 1 - segment.first_key < kSegmentTokens ||
                    segment.count < kSegmentPages ||
                    queries.last_keys[queries.count - 1] - segment.first_key >= attention.window;
  if (edge)
    add_values<F, NearFormat<F>, true>(attention, queries, segment, products, parts);
  else if (is_far<F>(segment, queries.last_keys[0]))
    add_values<F, FarFormat<F>, false>(attention, queries, segment, products, parts);
  else
    add_values<F, NearFormat<F>, false>(attention, queries, segment, products, parts);
}

template <class F>
INLINE void put_query(const Attention& attention, int row, int number, const float* angles, const float* mean,
                      Queries<F>& queries) {
  const int query = queries.count++, padded_dim = attention.padded_dim;
  alignas(64) float head[kMaxHeadDim], joined[kMaxHeadDim];
  const float* source = attention.queries.row(row) + number * attention.value_dim();
  if (const int latent = attention.latent) {
    const int rotary = attention.head_dim - latent;
    std::copy_n(attention.rotary_queries.row(row) + number * rotary, rotary,
                std::copy_n(source, latent, joined));
    source = joined;
  }
  position_head(attention, source, attention.query_norm, angles, head);
  for (int i = 0; mean && i < padded_dim; i += kLanes)
    store(head + i, load<Floats>(head + i) - load<Floats>(mean + i));
  float factor = score_factor(attention);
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
  if (!attention.sinks.empty()) sum += std::exp2(attention.sinks[number] * kLog2E - total.exponent);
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
INLINE void put_queries(const Attention& attention, const QueryTile& tile, const QueryTile& next,
                        Queries<F>& queries) {
  const int group = attention.group(), dim = attention.value_dim();
  queries.count = 0;
  for (int query = 0, position = tile.first_position, head = tile.first_head; query < tile.queries; ++query) {
    const int row = attention.row(*tile.chunk, position);
    const int number = queries.heads[query] = tile.kv_head * group + head;
    put_query<F>(attention, row, number, attention.angles(*tile.chunk, position),
                 attention.query_mean(tile.kv_head), queries);
    queries.last_keys[query] = attention.causal ? position : tile.last_key;
    queries.outputs[query] = attention.output.row(row) + number * dim;
    for (int i = 0; i < dim; i += 16) __builtin_prefetch(queries.outputs[query] + i, 1);
    if (++head == group) head = 0, ++position;
  }
  const float* next_queries = attention.queries.row(attention.row(*next.chunk, next.first_position));
  next_queries += next.kv_head * group * dim;
  for (int token = 0; token <= next.last_position - next.first_position; ++token)
    for (int i = 0; i < std::min(group, F::kRows) * dim; i += 16)
      __builtin_prefetch(next_queries + token * attention.queries.stride + i);
}

// A task's tiles take each segment in turn, so that it comes from memory once for them all.
template <class F>
void attend_as(const Attention& attention, const QueryTile* tiles, int count, const QueryTile& next) {
  using V = NearFormat<F>;
  const int padded_dim = attention.padded_values();
  Queries<F> queries[kMostTaskTiles];
  Partial totals[kMostTaskTiles][F::kRows], parts[F::kRows];
  for (int at = 0; at < count; ++at) {
    put_queries<F>(attention, tiles[at], at + 1 < count ? tiles[at + 1] : next, queries[at]);
    for (int query = 0; query < tiles[at].queries; ++query) totals[at][query].exponent = kMinusInfinity;
  }

  for (int index = tiles[0].first_segment; index < tiles[count - 1].end_segment; ++index) {
    for (int at = 0; at < count; ++at) {
      const QueryTile& tile = tiles[at];
      const Segment segment = find_segment(attention, tile, next, index, at, count);
      Partial* out = tile.partials ? tile.partials + index * tile.queries : parts;
      if (segment.count > 0) attend_segment<F>(attention, queries[at], segment, out);
      for (int query = 0; query < tile.queries; ++query) {
        if (segment.count <= 0) out[query].exponent = kMinusInfinity;
        if (!tile.partials) merge<V>(totals[at][query], out[query], padded_dim);
      }
    }
  }

  if (const QueryTile& tile = tiles[0]; tile.partials) {
    if (tile.finished->fetch_add(1, std::memory_order_acq_rel) + 1 < tile.segments) return;
    tile.finished->store(0, std::memory_order_relaxed);  // for the next layer
    for (int i = 0; i < tile.segments * tile.queries; ++i)
      merge<V>(totals[0][i % tile.queries], tile.partials[i], padded_dim);
  }
  for (int at = 0; at < count; ++at)
    for (int query = 0; query < tiles[at].queries; ++query)
      write_head<F>(attention, totals[at][query], queries[at].heads[query], queries[at].outputs[query]);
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

void attend(const Attention& attention, const QueryTile* tiles, int count, const QueryTile& next) {
  if constexpr (kMayFetchToL1<Int8>) {
    constexpr int kMostDim = 128;  // half a segment of larger heads would fill L1
    const bool few = tiles[0].queries < Int8::kRows && attention.padded_dim <= kMostDim;
    if (few && attention.format == KvFormat::int8 && has_deep_l1<Int8>())
      return attend_as<IntoL1<Int8>>(attention, tiles, count, next);
  }
  FOR_KV_FORMAT(attention.format, attend_as, attention, tiles, count, next);
}
