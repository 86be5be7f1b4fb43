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

// VNNI's byte multiplies leave vector pipes idle, so softmax runs between those of the next keys. A tile of
// fewer rows leaves it the registers.
template <class F>
constexpr bool kOverlaps =
    std::is_same_v<typename F::Value, uint8_t>&& kRegisterRows<F> == F::kRows && !kIntoL1<F>;
template <class F>
constexpr int kPrefillRows = kOverlaps<F> ? 2 * kSegmentPages : F::kRows;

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

// Each step of rounding a head waits long for the one before. So all tokens take a step before any takes the
// next, and their waits overlap.
template <class F>
void store_kv_as(const Attention& attention, const PagePiece& piece, int kv_head, const PagePiece& next,
                 int next_head) {
  constexpr int kBits = 32 / F::kPerWord;
  const Chunk& chunk = *piece.chunk;
  const int dim = attention.head_dim, padded_dim = attention.padded_dim, words = padded_dim / F::kPerWord;
  const int tokens = piece.tokens, first_slot = piece.position() % kPageTokens;
  char* const page = attention.page(chunk, piece.position() / kPageTokens, kv_head);
  char* const next_page = attention.page(*next.chunk, next.position() / kPageTokens, next_head);
  prefetch_slot<F>(attention, next_page, next.position() % kPageTokens);
  // Spread over several steps, since a processor may drop the prefetches that it has no room for.
  const auto prefetch_source = [&](int token, int heads_before) __attribute__((always_inline)) {
    const float* source = attention.kv.row(next.row() + std::min(token, next.tokens - 1));
    for (int i = 0; i < dim; i += 16) __builtin_prefetch(source + (heads_before + next_head) * dim + i);
  };

  alignas(64) float heads[kPageTokens * kMaxHeadDim];
  Floats mean_scores[kPageTokens];  // queries are rounded without their mean, which meets the exact key here
  const float* query_mean = attention.query_mean(kv_head);
  for (int token = 0; token < tokens; ++token) {
    float* key = heads + token * padded_dim;
    position_head(attention, attention.kv.row(piece.row() + token) + kv_head * dim, attention.key_norm,
                  attention.angles(chunk, piece.position() + token), key);
    Floats score = {};
    for (int i = 0; query_mean && i < padded_dim; i += kLanes)
      score = multiply_add(load<Floats>(key + i), load<Floats>(query_mean + i), score);
    mean_scores[token] = score;
  }
  float largest[kPageTokens];
  for (int token = 0; F::kPerWord == 4 && token < tokens; ++token) {
    prefetch_source(token, 0);
    largest[token] = rotate(heads + token * padded_dim, nullptr, padded_dim, heads + token * padded_dim);
  }
  for (int token = 0, slot = first_slot; token < tokens; ++token, ++slot) {
    float* key = heads + token * padded_dim;
    if constexpr (F::kPerWord == 4) {
      const Narrowed narrowed = narrow_rotated(key, padded_dim, Quantiser(largest[token]));
      PageScales& scales = page_scales<F>(attention, page);
      scales.keys[slot] = narrowed.scale;
      scales.key_offsets[slot] = F::total(typename F::Sum{}, narrowed.sum - Ints{})[0] * narrowed.scale;
    } else {
      prefetch_source(token, 0);
      narrow<F::kPerWord>(key, padded_dim);
    }
  }
  for (int token = 0; token < tokens; ++token) {
    char* column = key_column<F>(attention, page, first_slot + token);
    for (const float *key = heads + token * padded_dim, *end = key + words; key < end; key += 8) {
      UNROLL for (int i = 0; i < 8; ++i, column += kStepBytes) std::memcpy(column, key + i, 4);
    }
  }
  if (attention.latent) return;

  for (int token = 0; token < tokens; ++token) {
    float* value = heads + token * padded_dim;
    prefetch_source(token, attention.kv_heads);
    copy_head(attention.kv.row(piece.row() + token) + (attention.kv_heads + kv_head) * dim, dim, padded_dim,
              value);
    if (!attention.value_norm.gain.empty()) normalise_head(value, dim, attention.value_norm);
  }
  for (int token = 0; F::kPerWord == 4 && token < tokens; ++token)
    largest[token] = rotate(heads + token * padded_dim, nullptr, padded_dim, heads + token * padded_dim);
  for (int token = 0, slot = first_slot; token < tokens; ++token, ++slot) {
    const float steps = F::kPerWord == 4 ? Quantiser(largest[token]).steps : 1;
    // A word holds one dimension of consecutive tokens. The first of them clears what the page held before.
    const int shift = slot % F::kPerWord * kBits;
    char* to = value_words<F>(attention, page, slot, 0);
    for (int i = 0; i < padded_dim; i += kPanel, to += kPageTokens / F::kPerWord * kStepBytes) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const Floats x = load<Floats>(heads + token * padded_dim + i + half * kLanes);
        const Words bits = kBits == 8    ? (Words)(x * steps + kRounder) & 0xff
                           : kBits == 16 ? round_to_bfloat16(x) >> 16
                                         : (Words)x;
        char* word = to + half * sizeof bits;
        store(word, kBits < 32 ? (load<Words>(word) & ((1u << shift) - 1)) | bits << shift : bits);
      }
    }
  }
  const float factor = score_factor(attention);
  for (int token = 0, slot = first_slot; F::kPerWord == 4 && token < tokens; ++token, ++slot) {
    const float scale = Quantiser(largest[token]).scale;
    PageScales& scales = page_scales<F>(attention, page);
    scales.log_values[slot] = std::log2(scale) + sum_lanes(mean_scores[token]) * factor;
    scales.inverse_values[slot] = 1 / scale;
  }
}

INLINE void clear(Partial& total, int padded_dim) {
  total.exponent = kMinusInfinity;
  store(total.sums, Floats{});
  for (int dim = 0; dim < padded_dim; dim += kPanel) std::memset(total.values + dim, 0, kStepBytes);
}

// Readies a total for a part with this exponent, and returns how far that lies above the total's.
INLINE float make_room(Partial& total, float exponent, int padded_dim) {
  constexpr float kSlack = 16;  // floats have room to spare, so a total is seldom rescaled
  if (const float excess = exponent - total.exponent; __builtin_expect(excess <= kSlack, true)) return excess;
  if (exponent == kMinusInfinity) return exponent;
  if (total.exponent != kMinusInfinity) {
    const Floats factor = power_of_two<true>(splat(total.exponent - exponent));
    store(total.sums, load<Floats>(total.sums) * factor);
    for (int i = 0; i < padded_dim; i += kLanes)
      store(total.values + i, load<Floats>(total.values + i) * factor);
  }
  total.exponent = exponent;
  return 0;
}

// A first part is taken as it is, so a total that holds only one can later be merged in its place.
template <class F>
INLINE Floats merge_factors(Floats excesses) {
  return excesses == 0 ? splat(1) : power_of_two<F::kPerWord == 1>(excesses);
}

INLINE void merge_values(float* total, Floats values, float factor) {
  store(total, multiply_add(values, splat(factor), load<Floats>(total)));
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

// The pages that any of some tiles' queries can see, as places in the block table.
struct PageRange {
  int first, end;
};

INLINE PageRange visible_pages(const Attention& attention, const QueryTile& first, const QueryTile& last) {
  const int oldest =
      std::max(first.first_position + 1 - attention.window, first.first_segment * kSegmentTokens);
  return {oldest / kPageTokens, std::min(last.last_key / kPageTokens + 1, last.end_segment * kSegmentPages)};
}

struct Segment {
  char* pages[kSegmentPages];        // beyond `count`, the last one again
  const char* ahead[kSegmentPages];  // for each page, the one that this thread reads a segment later
  int count, first_key;
};

INLINE Segment find_segment(const Attention& attention, const QueryTile& tile, PageRange own,
                            const QueryTile& next, PageRange upcoming, int first) {
  const int end = std::min(own.end, round_up(first + 1, kSegmentPages));
  Segment segment = {{}, {}, end - first, first * kPageTokens};
  for (int i = 0; i < kSegmentPages; ++i) {
    const int place = std::min(first + i, end - 1), later = place + kSegmentPages,
              in_next = std::min(upcoming.first + later - own.end, upcoming.end - 1);
    segment.pages[i] = attention.page(*tile.chunk, place, tile.kv_head);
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

// A tile's work on one segment.
template <class F>
struct Visit {
  alignas(64) float scores[F::kRows][kSegmentTokens];  // at first, the products with the keys
  Floats sums[F::kRows];                               // of the weights
  float exponents[F::kRows];
  const Queries<F>* queries;
  Partial* totals;
  Segment segment;
};

// Turns a visit's products into the weights of its values, a vector at a time. One query can be weighed while
// the next is scored. If `Masked`, some of the queries do not see the whole segment.
template <class F, class V, bool Masked>
class Softmax {
 public:
  INLINE Softmax(const Attention& attention, Visit<F>& visit, typename V::Value* weights)
      : visit_(visit), weights_(weights), window_(attention.window) {
    UNROLL for (int page = 0; F::kPerWord == 4 && page < kSegmentPages; ++page) scales_[page] =
        &page_scales<F>(attention, visit.segment.pages[page]);
  }

  INLINE void begin_scores(int query) {
    scores_ = visit_.scores[query];
    query_scale_ = splat(visit_.queries->scales[query]);
    largest_ = splat(kMinusInfinity);
    const int last = visit_.queries->last_keys[query] - visit_.segment.first_key;
    const int latest = std::min(last, visit_.segment.count * kPageTokens - 1);
    ages_ = latest - lane_numbers(kEachLane);
    seen_ = std::max(window_ - (last - latest), 0) - Words{};
  }

  INLINE void score(int key) {
    Floats x = load<Floats>(scores_ + key);
    if constexpr (F::kPerWord == 4) {
      const PageScales& page = *scales_[key / kPageTokens];
      const int slot = key % kPageTokens;
      x = multiply_add(F::total((typename F::Sum)x, Ints{}), load<Floats>(page.keys + slot),
                       load<Floats>(page.key_offsets + slot));
      x = multiply_add(x, query_scale_, load<Floats>(page.log_values + slot));
    }
    if (Masked) x = (Words)(ages_ - key) < seen_ ? x : splat(kMinusInfinity);
    if (Masked || F::kPerWord == 4) store(scores_ + key, x);
    largest_ = maximum(largest_, x);
  }

  INLINE void end_scores(int query) { visit_.exponents[query] = max_lanes(largest_); }

  INLINE void begin_weights(int query) {
    const bool far = sizeof *weights_ == 1 || is_far<F>(visit_.segment, visit_.queries->last_keys[query]);
    steps_ = far ? 255 : 1 << 14;
    exponent_ = splat(visit_.exponents[query]);
    if (Masked) exponent_ = maximum(splat(std::numeric_limits<float>::lowest()), exponent_);
    if (F::kPerWord == 4) visit_.exponents[query] -= far ? std::log2(255.f) : 14;
    sums_ = Floats{};
  }

  INLINE void weigh(int query, int key) {
    const Floats x = load<Floats>(visit_.scores[query] + key) - exponent_;
    Floats weight;
    if constexpr (F::kPerWord == 4) {
      // 2^x to 0.2%, which is far less than int8 scores are off by. The largest rounds to at most 255.
      const Exponent exponent = split_exponent(x);
      weight = multiply_add(splat(0.337189f * steps_), exponent.fraction, splat(0.657636f * steps_));
      weight = shift_exponent(multiply_add(weight, exponent.fraction, splat(1.001724f * steps_)), exponent);
      const float* inverses = scales_[key / kPageTokens]->inverse_values;
      sums_ = multiply_add(weight, load<Floats>(inverses + key % kPageTokens), sums_);
    } else {
      sums_ += weight = power_of_two<F::kPerWord == 1>(x);
    }
    V::put(weights_ + tile_offset<V>(query, key), weight);
  }

  INLINE void end_weights(int query) { visit_.sums[query] = sums_; }

 private:
  Visit<F>& visit_;
  typename V::Value* const weights_;
  const int window_;
  const PageScales* scales_[kSegmentPages] = {};
  float* scores_;  // these are of the query that is scored
  Floats query_scale_, largest_;
  Ints ages_;
  Words seen_;
  Floats exponent_, sums_;  // and these of the one that is weighed
  float steps_;
};

template <class F>
INLINE void prefetch_scales(const Attention& attention, const char* page) {
  UNROLL for (size_t at = 0; F::kPerWord == 4 && at < sizeof(PageScales); at += 64)
      prefetch_for<F>(page + 2 * keys_bytes<F>(attention) + at);
}

// Decode is bound by memory, so all the while a visit prefetches the same parts of the pages ahead. L1 has
// room only for half as far: the values with the keys, and the next keys with the values.
template <class F>
INLINE void multiply_keys(const Attention& attention, Visit<F>& visit) {
  const Segment& segment = visit.segment;
  const int rows = visit.queries->count, blocks = attention.padded_dim / kBlock;
  for (int key = 0; key < segment.count * kPageTokens; key += kPanel) {
    const char *page = segment.pages[key / kPageTokens], *ahead = segment.ahead[key / kPageTokens];
    const size_t half = keys_bytes<F>(attention), offset = key % kPageTokens * (half / kPageTokens);
    const Span span = {page + offset, (kIntoL1<F> ? page + half : ahead) + offset};
    multiply_rows<F>(rows, visit.queries->values,
                     {&span, 1, blocks, kStepBytes, &visit.scores[0][key], kSegmentTokens / kLanes});
    if (!kIntoL1<F> && !offset) prefetch_scales<F>(attention, ahead);
  }
}

// The same, with a query's softmax between the steps of each page's first two blocks. The first query comes
// scored. Returns the first that is not weighed, which is scored too.
template <class F, class Softmax>
INLINE int multiply_keys(const Attention& attention, Visit<F>& visit, Softmax& softmax) {
  constexpr int kSteps = kBlock / F::kPerWord, kRows = kPrefillRows<F>;
  static_assert(kSteps * kLanes == kSegmentTokens && kPanel == kPageTokens && kRows < F::kRows);
  const int blocks = attention.padded_dim / kBlock;
  int query = 0;
  for (int page = 0, pages = visit.segment.count; page < pages; ++page) {
    const char *keys = visit.segment.pages[page], *ahead = visit.segment.ahead[page];
    const char* inputs = reinterpret_cast<const char*>(visit.queries->values);
    typename F::Sum sums[kRows][2] = {};
    const auto multiply = [&](int step) __attribute__((always_inline)) {
      asm volatile("" ::: "memory");  // or GCC gathers the loads and prefetches of many steps
      prefetch_step<F>(std::exchange(ahead, ahead + kStepBytes));
      multiply_step<F>(sums, inputs + 4 * step, std::exchange(keys, keys + kStepBytes));
      if (step + 1 == kSteps) inputs += F::kRows * kBlock;
    };
    UNROLL for (int block = 0; block < 2; ++block, ++query) {
      softmax.begin_weights(query);
      softmax.begin_scores(query + 1);  // after the last query, of a spare row
      UNROLL for (int step = 0; step < kSteps; ++step) {
        // The scores come early, so that their largest is known in time.
        if (step < kSteps / 2) softmax.score(step * kPanel), softmax.score(step * kPanel + kLanes);
        if (step == kSteps / 2 + 1) softmax.end_scores(query + 1);
        multiply(step);
        softmax.weigh(query, step * kLanes);
      }
      softmax.end_weights(query);
    }
    for (int block = 2; block < blocks; ++block) {
      UNROLL for (int step = 0; step < kSteps; ++step) multiply(step);
    }
    UNROLL for (int i = 0; i < 2 * kRows; ++i)
        store(visit.scores[i / 2] + page * kPanel + i % 2 * kLanes, sums[i / 2][i % 2]);
    prefetch_scales<F>(attention, visit.segment.ahead[page]);
  }
  return query;
}

// The weights of a visit's values. Meanwhile it multiplies the keys of the `next`, if there is one.
template <class F, class V, bool Masked>
NOINLINE void weigh(const Attention& attention, Visit<F>& visit, Visit<F>* next, typename V::Value* weights) {
  Softmax<F, V, Masked> softmax(attention, visit, weights);
  const int pages = !Masked ? kSegmentPages : visit.segment.count, count = visit.queries->count;
  const auto score = [&](int query, int pages) __attribute__((always_inline)) {
    softmax.begin_scores(query);
    UNROLL for (int page = 0; page < kSegmentPages; ++page) {
      if (page == pages) break;
      UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) softmax.score(page * kPageTokens + slot);
    }
    softmax.end_scores(query);
  };
  score(0, next ? kSegmentPages : pages);  // beside the multiplies, the mask hides the pages that are missing
  int first = 0;
  if constexpr (kOverlaps<F>)
    if (next) first = multiply_keys(attention, *next, softmax);
  for (int query = first + 1; query < count; ++query) score(query, pages);
  for (int query = first; query < count; ++query) {
    softmax.begin_weights(query);
    UNROLL for (int page = 0; page < kSegmentPages; ++page) {
      if (page == pages) break;
      if (kIntoL1<F> && query == std::min(page, count - 1))  // memory would be idle meanwhile
        prefetch_scales<F>(attention, visit.segment.ahead[page]);
      UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes)
          softmax.weigh(query, page * kPageTokens + slot);
    }
    softmax.end_weights(query);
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
template <class F, class V>
NOINLINE void add_values(const Attention& attention, const Visit<F>& visit,
                         const typename V::Value* weights) {
  static_assert(V::kRows == F::kRows);
  const Segment& segment = visit.segment;
  const int rows = visit.queries->count, padded_dim = attention.padded_values();
  Partial* const totals = visit.totals;
  float factors[round_up(F::kRows, kLanes)] = {};
  for (int query = 0; query < rows; ++query)
    factors[query] = make_room(totals[query], visit.exponents[query], padded_dim);
  // A vector loaded from single stores waits for them, which pays only if there are several.
  constexpr int kFewRows = 4;
  for (int query = 0; rows <= kFewRows && query < rows; ++query)
    factors[query] = merge_factors<F>(splat(factors[query]))[0];
  for (int at = 0; rows > kFewRows && at < rows; at += kLanes)
    store(factors + at, merge_factors<F>(load<Floats>(factors + at)));
  const auto merge = [&](int query, int dim, const typename V::Sum(&sums)[2]) __attribute__((always_inline)) {
    const float factor = factors[query];
    UNROLL for (int half = 0; half < 2; ++half)
        merge_values(totals[query].values + dim + half * kLanes, V::total(sums[half], Ints{}), factor);
  };

  alignas(64) char turned[kSegmentPages][kPageTokens * kStepBytes / F::kPerWord];
  for (int dim = 0; dim < padded_dim; dim += kPanel) {
    const size_t half = keys_bytes<F>(attention), offset = dim * (kPageTokens * 4 / F::kPerWord);
    Span spans[kSegmentPages];
    for (int page = 0; page < segment.count; ++page) {
      spans[page] = {segment.pages[page] + half + offset,
                     segment.ahead[page] + (kIntoL1<F> ? 0 : half) + offset};
      if (F::kPerWord == 4 || !attention.latent) continue;
      turn_latents<F>(attention, segment.pages[page], dim, turned[page]);
      spans[page] = {turned[page], turned[page]};
    }
    if constexpr (kOverlaps<F>) {
      if (rows == kPrefillRows<F>) {  // with the tile inlined, its sums stay in registers
        typename V::Sum sums[kPrefillRows<F>][2];
        multiply_tile<V, kPrefillRows<F>>(weights, {spans, segment.count, 1, kStepBytes, sums, 2});
        UNROLL for (int query = 0; query < kPrefillRows<F>; ++query) merge(query, dim, sums[query]);
        continue;
      }
    }
    typename V::Sum sums[F::kRows][2];
    multiply_rows<V>(rows, weights, {spans, segment.count, 1, kStepBytes, sums, 2});
    for (int query = 0; query < rows; ++query) merge(query, dim, sums[query]);
  }
  for (int query = 0; query < rows; ++query)
    merge_values(totals[query].sums, visit.sums[query], factors[query]);
}

template <class F, class V, bool Masked>
INLINE void finish_as(const Attention& attention, Visit<F>& visit, Visit<F>* next) {
  alignas(64) typename V::Value weights[F::kRows * kSegmentTokens];
  weigh<F, V, Masked>(attention, visit, next, weights);
  add_values<F, V>(attention, visit, weights);
}

// All that follows the product with the keys.
template <class F>
void finish(const Attention& attention, Visit<F>& visit, Visit<F>* next = nullptr) {
  const Segment& segment = visit.segment;
  const int *last_keys = visit.queries->last_keys, count = visit.queries->count;
  if (last_keys[0] + 1 - segment.first_key < kSegmentTokens || segment.count < kSegmentPages ||
      last_keys[count - 1] - segment.first_key >= attention.window)
    finish_as<F, NearFormat<F>, true>(attention, visit, next);
  else if (is_far<F>(segment, last_keys[0]))
    finish_as<F, FarFormat<F>, false>(attention, visit, next);
  else
    finish_as<F, NearFormat<F>, false>(attention, visit, next);
}

// As in `store_kv_as`, all the queries take each step together.
template <class F>
INLINE void put_queries(const Attention& attention, const QueryTile& tile, Queries<F>& queries) {
  const int group = attention.group(), dim = attention.value_dim(), padded_dim = attention.padded_dim;
  const int count = queries.count = tile.queries;
  const float *mean = attention.query_mean(tile.kv_head), factor = score_factor(attention);
  alignas(64) float heads[F::kRows * kMaxHeadDim], joined[kMaxHeadDim];
  for (int query = 0, position = tile.first_position, place = tile.first_head; query < count; ++query) {
    const int row = attention.row(*tile.chunk, position);
    const int number = queries.heads[query] = tile.kv_head * group + place;
    const float* source = attention.queries.row(row) + number * dim;
    if (const int rotary = attention.head_dim - dim) {
      std::copy_n(attention.rotary_queries.row(row) + number * rotary, rotary,
                  std::copy_n(source, dim, joined));
      source = joined;
    }
    float* head = heads + query * padded_dim;
    position_head(attention, source, attention.query_norm, attention.angles(*tile.chunk, position), head);
    for (int i = 0; mean && i < padded_dim; i += kLanes)
      store(head + i, load<Floats>(head + i) - load<Floats>(mean + i));
    queries.last_keys[query] = attention.causal ? position : tile.last_key;
    queries.outputs[query] = attention.output.row(row) + number * dim;
    if (++place == group) place = 0, ++position;
  }
  float largest[F::kRows];
  for (int query = 0; F::kPerWord == 4 && query < count; ++query)
    largest[query] = rotate(heads + query * padded_dim, nullptr, padded_dim, heads + query * padded_dim);
  for (int query = 0; query < count; ++query) {
    float steps = queries.scales[query] = factor;
    if constexpr (F::kPerWord == 4) {
      const Quantiser quantiser(largest[query], input_steps<F>(padded_dim));
      queries.scales[query] *= quantiser.scale;
      steps = quantiser.steps;
    }
    for (int block = 0; block < padded_dim; block += kBlock) {
      UNROLL for (int i = 0; i < kBlock; i += kLanes)
          F::put(queries.values + tile_offset<F>(query, block) + i,
                 load<Floats>(heads + query * padded_dim + block + i) * steps);
    }
  }
  if (count < F::kRows) queries.scales[count] = queries.last_keys[count] = 0;  // the spare row's
}

template <class F>
INLINE void write_heads(const Attention& attention, const Queries<F>& queries, Partial* totals) {
  float factors[F::kRows];
  for (int query = 0; query < queries.count; ++query) {
    const Partial& total = totals[query];
    float sum = NAN;  // only scores that are not numbers leave nothing merged
    if (total.exponent != kMinusInfinity) sum = sum_lanes(load<Floats>(total.sums));
    if (!attention.sinks.empty())
      sum += std::exp2(attention.sinks[queries.heads[query]] * kLog2E - total.exponent);
    factors[query] = (F::kPerWord == 4 ? 1 / kRotationGain : 1) / sum;
  }
  for (int query = 0; F::kPerWord == 4 && query < queries.count; ++query)
    rotate(totals[query].values, nullptr, attention.padded_dim, totals[query].values);
  const int dim = attention.value_dim();
  for (int query = 0; query < queries.count; ++query) {
    const float *values = totals[query].values, factor = factors[query];
    float* out = queries.outputs[query];
    int i = 0;
    for (; i + kLanes <= dim; i += kLanes) store(out + i, load<Floats>(values + i) * factor);
    for (; i < dim; ++i) out[i] = values[i] * factor;
  }
}

// A tile's outputs, and the queries that the tile at the same `place` of the next task is likely to have.
template <class F>
INLINE void prefetch_rows(const Attention& attention, const Queries<F>& queries, const QueryTile& next,
                          int place) {
  const int group = attention.group(), dim = attention.value_dim(),
            skipped = next.first_head + place * next.queries;
  int position = next.first_position + skipped / group, head = skipped % group;
  for (int query = 0; query < queries.count; ++query) {
    for (int i = 0; i < dim; i += 16) __builtin_prefetch(queries.outputs[query] + i, 1);
    if (position >= next.chunk->start + next.chunk->tokens) continue;
    const float* source = attention.queries.row(attention.row(*next.chunk, position));
    for (int i = 0; i < dim; i += 16) __builtin_prefetch(source + (next.kv_head * group + head) * dim + i);
    if (++head == group) head = 0, ++position;
  }
}

// A task's tiles take each segment in turn, so that it comes from memory once for them all.
template <class F>
void attend_as(const Attention& attention, const QueryTile* tiles, int count, const QueryTile& next) {
  const QueryTile& leader = tiles[0];
  const int padded_dim = attention.padded_values();
  constexpr int kMostTiles = kMostTaskTiles * F::kRows / kPrefillRows<F>;
  Queries<F> queries[kMostTiles];
  Partial totals[kMostTiles][F::kRows];
  Partial* const parts = leader.partials ? leader.partials + leader.first_segment * leader.queries : nullptr;
  for (int at = 0; at < count; ++at) {
    put_queries<F>(attention, tiles[at], queries[at]);
    for (int query = 0; query < tiles[at].queries; ++query) {
      clear(totals[at][query], padded_dim);
      if (parts) clear(parts[query], padded_dim);
    }
  }

  const PageRange own = visible_pages(attention, leader, tiles[count - 1]);
  const PageRange upcoming = visible_pages(attention, next, next);
  Visit<F> visits[2], *waiting = nullptr;  // for the next keys, beside which its softmax will run
  for (int first = own.first; first < own.end; first = round_up(first + 1, kSegmentPages)) {
    const Segment segment = find_segment(attention, leader, own, next, upcoming, first);
    for (int at = 0; at < count; ++at) {
      if (first == own.first) prefetch_rows(attention, queries[at], next, at);
      const int pages = std::min(segment.count, tiles[at].last_key / kPageTokens + 1 - first);
      if (pages <= 0) continue;
      Visit<F>& visit = visits[waiting == visits];
      visit.queries = queries + at, visit.totals = parts ? parts : totals[at];
      visit.segment = segment, visit.segment.count = pages;
      UNROLL for (int i = 0; i < kSegmentPages; ++i)  // the tiles share out the prefetching
          if (count > 1 && (i < count ? i : i % count) != at) visit.segment.ahead[i] = segment.pages[i];
      const bool waits = kOverlaps<F> && tiles[at].queries == kPrefillRows<F>;
      if (waiting) finish(attention, *waiting, waits ? &visit : nullptr);
      if (!waiting || !waits) multiply_keys(attention, visit);
      if (!waits) finish(attention, visit);
      waiting = waits ? &visit : nullptr;
    }
  }
  if (waiting) finish(attention, *waiting);

  if (parts) {
    if (leader.finished->fetch_add(1, std::memory_order_acq_rel) + 1 < leader.segments) return;
    leader.finished->store(0, std::memory_order_relaxed);  // for the next layer
    for (int i = 0; i < leader.segments * leader.queries; ++i) {
      Partial &total = totals[0][i % leader.queries], &part = leader.partials[i];
      const float factor = merge_factors<F>(splat(make_room(total, part.exponent, padded_dim)))[0];
      merge_values(total.sums, load<Floats>(part.sums), factor);
      for (int dim = 0; dim < padded_dim; dim += kLanes)
        merge_values(total.values + dim, load<Floats>(part.values + dim), factor);
    }
  }
  for (int at = 0; at < count; ++at) write_heads(attention, queries[at], totals[at]);
}

#define FOR_KV_FORMAT(format, function, ...)                        \
  (format == KvFormat::int8       ? function<Int8>(__VA_ARGS__)     \
   : format == KvFormat::bfloat16 ? function<BFloat16>(__VA_ARGS__) \
                                  : function<Float32>(__VA_ARGS__))

// One tile takes all of a KV head's queries if it can.
template <class F>
int tile_queries_as(int queries) {
  return queries <= F::kRows ? F::kRows : kPrefillRows<F>;
}

int tile_queries(KvFormat format, int queries) { return FOR_KV_FORMAT(format, tile_queries_as, queries); }

void store_kv(const Attention& attention, const PagePiece& piece, int kv_head, const PagePiece& next,
              int next_head) {
  FOR_KV_FORMAT(attention.format, store_kv_as, attention, piece, kv_head, next, next_head);
}

void attend(const Attention& attention, const QueryTile* tiles, int count, const QueryTile& next) {
  if constexpr (kMayFetchToL1<Int8>) {
    constexpr int kMostDim = 128;  // half a segment of larger heads would fill L1
    const bool few =
        tiles[0].chunk->tokens * attention.group() < Int8::kRows && attention.padded_dim <= kMostDim;
    if (few && attention.format == KvFormat::int8 && has_deep_l1<Int8>())
      return attend_as<IntoL1<Int8>>(attention, tiles, count, next);
  }
  FOR_KV_FORMAT(attention.format, attend_as, attention, tiles, count, next);
}
