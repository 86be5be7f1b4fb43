// Two products for one multiply, by Winograd's inner product:
//   a0 w0 + a1 w1 = (a0 + w1)(a1 + w0) - a0 a1 - w0 w1
// Zen 4 and 5 have four vector pipes, and only two of them multiply, so the additions are nearly free. Both
// sums must fit a byte. Summed over columns, what is subtracted is a constant of the row and one of the
// channel. The result is the plain tile's integer.

// Activations are signed. Weights are unsigned, with 128 added, but for the first word of each pair.
struct Winograd : Unsigned {
  static constexpr int kPerWord = 4, kRows = 8;
  static INLINE Floats total(Sum sum, Ints channel_excess) {
    return __builtin_convertvector((Ints)((Words)sum - (Words)channel_excess), Floats);
  }
  static INLINE void multiply(int rows, const Weight&, const Operand&, int first_row, const Matmul&, bool);
};

template <>
constexpr bool kOwnTile<Winograd> = true;
template <>
constexpr int kLastTileRows<Winograd> = 10;

// A block's words are a pair, a plain word, a pair, a plain word and a pair. That keeps all four pipes busy.
constexpr int kBlockWords = kBlock / 4, kBlockBytes = kBlockWords * kStepBytes;
constexpr bool starts_pair(int word) { return word % kBlockWords % 3 == 0; }
constexpr bool ends_pair(int word) { return word % kBlockWords % 3 == 1; }

// These are volatile, or GCC moves the loads of a whole block to its start and spills them.
INLINE Words load_in_order(const char* from) {
  Words words;
  asm volatile("vmovdqa64 %1, %0" : "=v"(words) : "m"(*reinterpret_cast<const Words*>(from)));
  return words;
}
INLINE Words broadcast_in_order(const void* from) {
  Words words;
  asm volatile("vpbroadcastd %1, %0" : "=v"(words) : "m"(*reinterpret_cast<const uint32_t*>(from)));
  return words;
}
INLINE Ints add_word(Ints sum, Words inputs, Words weights) {
  asm volatile("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  return sum;
}
INLINE void add_words(Ints (&sums)[2], Words inputs, const Words* weights) {
  UNROLL for (int half = 0; half < 2; ++half) sums[half] = add_word(sums[half], inputs, weights[half]);
}
INLINE Ints add_pair(Ints sum, Words a0, Words a1, Words w0, Words w1) {
  Words first, second;
  asm volatile("vpaddb %3, %6, %1\n\tvpaddb %4, %5, %2\n\tvpdpbusd %2, %1, %0"
               : "+v"(sum), "=&v"(first), "=&v"(second)
               : "v"(a0), "v"(a1), "v"(w0), "v"(w1));
  return sum;
}

// A sparse prefetch covers up to a quarter as many bytes as the tile reads, and a dense one as many.
enum class Fetch { sparse, dense, dense_to_l1 };

template <Fetch How>
INLINE void prefetch_step(const char* ahead) {
  constexpr int kLocality = How == Fetch::dense_to_l1 ? 3 : 2;
  __builtin_prefetch(ahead, 0, kLocality);
  __builtin_prefetch(ahead + 64, 0, kLocality);
}

// Weights that lie in memory as the tile takes them. Another panel is prefetched at an even pace.
template <Fetch How>
struct Stored {
  static constexpr bool kMixed = true;
  const char *at, *ahead;
  size_t ahead_bytes;
  INLINE Stored(const char* at, const char* ahead, size_t ahead_bytes)
      : at(at), ahead(ahead), ahead_bytes(ahead_bytes) {}
  INLINE Stored(const Matmul& matmul)
      : Stored(matmul.spans->weights, matmul.spans->ahead, matmul.ahead_bytes) {}
  INLINE void read(int word, Words* halves) {
    UNROLL for (int half = 0; half < 2; ++half, at += sizeof(Words)) halves[half] = load_in_order(at);
    if (How != Fetch::sparse) prefetch_step<How>(ahead);
    if (How == Fetch::sparse && word % 2 == 0) prefetch_to_l2(ahead);
    ahead += ahead_bytes;
  }
};

// The pipes are busiest if pairs and plain words take turns row by row, but that is `Mixed` only where three
// more registers are free. The plain word is then a distant row's, whose sums are ready.
template <bool Mixed, class Source, int TileRows>
INLINE void multiply_winograd_block(const int8_t* inputs, Source& source, Ints (&sums)[TileRows][2],
                                    size_t next_tile = 0) {
  UNROLL for (int word = 0; word < kBlockWords; word += 3, inputs += 12) {
    const auto words = [&](int row) {
      return inputs + row / Winograd::kRows * next_tile + row % Winograd::kRows * kBlock;
    };
    const bool plain = word + 2 < kBlockWords;
    Words w[6];
    UNROLL for (int i = 0; i < 2 + (Mixed && plain); ++i) source.read(word + i, w + 2 * i);
    UNROLL for (int row = 0; row < TileRows; ++row) {
      const Words a0 = broadcast_in_order(words(row));
      const Words a1 = broadcast_in_order(words(row) + 4);
      const int other = (row + TileRows / 2) % TileRows;
      const Words a2 = Mixed && plain ? broadcast_in_order(words(other) + 8) : Words{};
      UNROLL for (int half = 0; half < 2; ++half) sums[row][half] =
          add_pair(sums[row][half], a0, a1, w[half], w[2 + half]);
      if (Mixed && plain) add_words(sums[other], a2, w + 4);
    }
    if (Mixed || !plain) continue;
    source.read(word + 2, w);
    UNROLL for (int row = 0; row < TileRows; ++row)
        add_words(sums[row], broadcast_in_order(words(row) + 8), w);
  }
}

template <class Source, int TileRows>
void multiply_winograd_tile(const Operand& operand, int first_row, const Matmul& matmul) {
  Source weights(matmul);
  Ints sums[TileRows][2], *const out = static_cast<Ints*>(matmul.sums);
  const GroupScale* rows = operand.groups + first_row;
  UNROLL for (int i = 0; i < 2 * TileRows; ++i) sums[i / 2][i % 2] =
      (Ints)broadcast_in_order(&rows[i / 2].pair_start);
  constexpr size_t kInputBytes = Winograd::kRows * kBlock;
  const size_t row_bytes = matmul.span_blocks * kBlock, tile_bytes = Winograd::kRows * row_bytes;
  const int8_t *inputs = reinterpret_cast<const int8_t*>(operand.data) + first_row * row_bytes,
               *end = inputs + tile_bytes;
  constexpr bool kMixed = Source::kMixed && TileRows < kLastTileRows<Winograd>;
  do multiply_winograd_block<kMixed>(inputs, weights, sums, tile_bytes);
  while ((inputs += kInputBytes) < end);
  UNROLL for (int i = 0; i < 2 * TileRows; ++i) out[i] = sums[i / 2][i % 2];
}

template <class Source, size_t... Index>
constexpr auto winograd_tiles(std::index_sequence<Index...>) {
  return std::array{multiply_winograd_tile<Source, Index + 1>...};
}
template <class Source, int MostRows = Winograd::kRows>
constexpr auto kWinogradTiles = winograd_tiles<Source>(std::make_index_sequence<MostRows>());

INLINE void Winograd::multiply(int rows, const Weight&, const Operand& operand, int first_row,
                               const Matmul& matmul, bool) {
  constexpr int kMost = kLastTileRows<Winograd>;
  // Among many rows, the next panel would only push this one out of L1.
  const auto& tiles = matmul.ahead_bytes > kStepBytes / 4 && has_deep_l1<Int8>()
                          ? kWinogradTiles<Stored<Fetch::dense_to_l1>, kMost>
                          : kWinogradTiles<Stored<Fetch::dense>, kMost>;
  tiles[rows - 1](operand, first_row, matmul);
}

// A channel's excess is what the tile gives if all activations are zero.
void pack_winograd(const Weight& weight, int channel, float* row, const ScaleAndZero*) {
  weight.scales[channel] = narrow<4, Int8, 7>(row, weight.padded_width).scale;
  char* to = first_word(weight, channel);
  __m256i excess = {};
  for (const float* end = row + weight.padded_width / 4; row < end; row += kBlockWords, to += kBlockBytes) {
    UNROLL for (int word = 0; word < kBlockWords; ++word)
        store(to + word * kStepBytes, load<uint32_t>(row + word) ^ (starts_pair(word) ? 0 : 0x80808080));
    const __m256i words = load<__m256i>(row), next = _mm256_alignr_epi32(words, words, 1);
    excess =
        _mm256_dpbusd_epi32(excess, _mm256_maskz_xor_epi32(0b01001001, next, _mm256_set1_epi8(-128)), words);
  }
  weight.sums[channel] = _mm512_reduce_add_epi32(_mm512_zextsi256_si512(excess));
}

// Minus what the tile gives for some columns of a row if all weights are zero.
template <class F>
INLINE int32_t pair_start(const int8_t* block, int columns) {
  __m256i sums = {};
  for (; columns > 0; columns -= kBlock, block += F::kRows * kBlock) {
    const __m256i inputs = load<__m256i>(block);
    const __m256i partners = _mm256_maskz_alignr_epi32(0b10010010, inputs, inputs, 7);
    const __m256i factors = _mm256_maskz_xor_epi32(0b10110110, partners, _mm256_set1_epi8(-128));
    sums = _mm256_add_epi32(sums, _mm256_dpbusd_epi32(__m256i{}, factors, inputs));
  }
  __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
  sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0b11'10));
  return -static_cast<uint32_t>(_mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0b01))));
}

// In int7 a whole row is one group.
template <class F, auto Prepare>
void prepare_winograd(const Weight& weight, const Rows& rows, const Norm& norm, const Operand& operand,
                      int first_row, int end_row, float* scratch) {
  Prepare(weight, rows, norm, operand, first_row, end_row, scratch);
  const int width = weight.padded_width, columns = weight.format->grouped ? weight.group : width;
  for (int row = first_row; row < end_row; ++row) {
    const int8_t* tile = operand_tile<F>(operand, row, width);
    const int place = row % F::kRows;
    GroupScale* group = operand.groups + static_cast<size_t>(row - place) * (width / columns) + place;
    for (int first = 0; first < width; first += columns, group += F::kRows)
      group->pair_start = pair_start<F>(tile + tile_offset<F>(place, first), columns);
  }
}

void copy_winograd_row(const Weight& weight, const Operand& from, int row, const Operand& to, int to_row) {
  copy_row<Winograd>(weight, from, row, to, to_row);
  to.groups[to_row] = from.groups[row];
}

// On one block, which stays in L1.
double burn_winograd(int rounds) {
  alignas(64) static constexpr char kZeros[kBlockBytes] = {};
  Ints sums[Winograd::kRows][2] = {};
  for (int round = 0; round < rounds; round += kBlockWords) {
    Stored<Fetch::dense> weights = {kZeros, kZeros, 0};
    multiply_winograd_block<true>(reinterpret_cast<const int8_t*>(kZeros), weights, sums);
  }
  return 2.0 * rounds * Winograd::kRows * kStepBytes;
}

// This thread's room for a 4-bit panel that it expands to bytes.
struct alignas(64) Line {
  char bytes[64];
};
INLINE Words* expanded_panel(size_t bytes) {
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(bytes / sizeof(Line));
  return reinterpret_cast<Words*>(lines.data());
}

// For each group, minus its channels' excess, and its words.
void expand_panel(const Weight& weight, const char* panel) {
  Words* to = expanded_panel(2 * weight.panel_bytes);
  Nibbles reader = {panel};
  for (int left = weight.groups(), group = weight.group; left > 0; --left) {
    Words* const header = std::exchange(to, to + 2);
    Ints excess[2] = {};
    reader.begin_group();
    for (int column = 0; column < group; column += kBlock) {
      Words words[kBlockWords][2];
      UNROLL for (int i = 0; i < 2 * kBlockWords; ++i) {
        const int word = i / 2, half = i % 2;
        const __m512i offset = _mm512_set1_epi8((starts_pair(word) ? 0 : 128) - kInt4Zero);
        *to++ = words[word][half] = (Words)_mm512_add_epi8((__m512i)reader.next(half, word % 2), offset);
        if (ends_pair(word)) excess[half] = add_word(excess[half], words[word - 1][half], words[word][half]);
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) header[half] = -(Words)excess[half];
  }
}

// The scales are read from the panel itself.
template <Needs N, int TileRows>
void multiply_expanded_tile(const Weight& weight, const char* panel, Stored<Fetch::sparse> weights,
                            const int8_t* inputs, const GroupScale* groups, Floats (*out)[2]) {
  const int group_blocks = weight.group / kBlock;
  Floats totals[TileRows][2];
  UNROLL for (auto& row : totals) row[0] = row[1] = Floats{};
  for (Nibbles header = {panel}; header.at < panel + weight.panel_bytes;
       header.at += kStepBytes + group_blocks * kBlockBytes / 2, groups += Int4::kRows) {
    const Words* const minus_excess =
        reinterpret_cast<const Words*>(std::exchange(weights.at, weights.at + kStepBytes));
    Ints sums[TileRows][2];
    UNROLL for (int i = 0; i < 2 * TileRows; ++i) sums[i / 2][i % 2] =
        (Ints)(minus_excess[i % 2] + groups[i / 2].pair_start);
    int blocks = group_blocks;
    do multiply_winograd_block<false>(std::exchange(inputs, inputs + Int4::kRows * kBlock), weights, sums);
    while (--blocks);
    UNROLL for (int half = 0; half < 2; ++half) {
      ScalesAndZeros stored = header.scales_and_zeros(half);
      stored.zeros -= kInt4Zero;
      UNROLL for (int row = 0; row < TileRows; ++row)
          add_group<N>(totals[row][half], Unsigned::total(sums[row][half], Ints{}), stored, groups[row]);
    }
  }
  UNROLL for (int row = 0; row < TileRows; ++row) out[row][0] = totals[row][0], out[row][1] = totals[row][1];
}

// As on the plain tile, rows are multiplied in halves, so that their totals stay in registers.
struct Expanded : Int4 {
  static constexpr int kHalf = kRows / 2;

  template <Needs N, size_t... Index>
  static constexpr auto tiles(std::index_sequence<Index...>) {
    return std::array{multiply_expanded_tile<N, Index + 1>...};
  }

  static INLINE void multiply(int rows, const Weight& weight, const Operand& operand, int first_row,
                              const Matmul& matmul, bool) {
    const int8_t* inputs = operand_tile<Int4>(operand, first_row, weight.padded_width);
    const GroupScale* groups = tile_groups<Int4>(weight, operand, first_row);
    // With its headers, a panel has at most 5/8 of its expanded size.
    const size_t ahead_bytes = divide_up(matmul.ahead_bytes * 5, rows > kHalf ? 16 : 8);
    Stored<Fetch::sparse> weights = {reinterpret_cast<char*>(expanded_panel(0)), matmul.spans->ahead,
                                     ahead_bytes};
    with_needs<Nibbles, Unsigned>(weight, [&](auto needs) {
      static constexpr auto kTiles = tiles<needs()>(std::make_index_sequence<kHalf>());
      for (int row = 0; row < rows; row += kHalf, weights.ahead += ahead_bytes * weight.padded_width / 4)
        kTiles[std::min(rows - row, kHalf) - 1](weight, matmul.spans->weights, weights, inputs + row * kBlock,
                                                groups + row, static_cast<Floats(*)[2]>(matmul.sums) + row);
    });
  }
};

template <>
constexpr bool kOwnTile<Expanded> = true;

// Few rows do not pay for expanding a panel, and take the plain tile.
void multiply_int4(const Linear& linear, int panel, int first_row, int end_row, Best* best) {
  if (end_row - first_row < 4 * Int4::kRows) return multiply<Int4>(linear, panel, first_row, end_row, best);
  expand_panel(*linear.weight, linear.weight->memory.get() + linear.weight->start(panel));
  multiply<Expanded>(linear, panel, first_row, end_row, best);
}

#include "trellis.inl"

// L3 keeps up with the tile's activations, and longer tasks read the weights less often.
constexpr int kUncachedRows = 256;
constexpr auto kPrepareInt7 = prepare_winograd<Winograd, prepare_plain<Winograd, 7>>;

// Not MXFP4: its groups are so short that their scales cost as much as the pairs save.
constexpr WeightFormat kWinogradFormats[] = {
    {"int7", kPanel, Winograd::kRows, 1, false, 8, 0, 7, 0, pack_winograd, nullptr, kPrepareInt7,
     copy_winograd_row, multiply<Winograd>, burn_winograd, kUncachedRows},
    {"int4_trellis", kPanel, Trellis::kRows, 1, false, 4, 0, 7, 0, pack_trellis, nullptr, kPrepareInt7,
     copy_winograd_row, multiply<Trellis>, nullptr, kUncachedRows},
    {"int4", kPanel, Int4::kRows, 1, true, 4, 4, 8, 0, pack_int4, nullptr,
     prepare_winograd<Int4, prepare_groups<Int4>>, copy_row<Int4>, multiply_int4, nullptr},
};
