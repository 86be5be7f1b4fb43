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
  static INLINE void multiply(int rows, const Weight&, const Operand&, int first_row, const Matmul&);
};

template <>
constexpr bool kOwnTile<Winograd> = true;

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
INLINE Words broadcast_in_order(const int8_t* from) {
  Words words;
  asm volatile("vpbroadcastd %1, %0" : "=v"(words) : "m"(*reinterpret_cast<const uint32_t*>(from)));
  return words;
}
INLINE Ints add_word(Ints sum, Words inputs, Words weights) {
  asm volatile("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  return sum;
}
INLINE Ints add_pair(Ints sum, Words a0, Words a1, Words w0, Words w1) {
  Words first, second;
  asm volatile("vpaddb %3, %6, %1\n\tvpaddb %4, %5, %2\n\tvpdpbusd %2, %1, %0"
               : "+v"(sum), "=&v"(first), "=&v"(second)
               : "v"(a0), "v"(a1), "v"(w0), "v"(w1));
  return sum;
}

// Weights that lie in memory as the tile takes them.
struct Stored {
  const char* at;
  INLINE void read(int, Words* halves) {
    UNROLL for (int half = 0; half < 2; ++half, at += sizeof(Words)) halves[half] = load_in_order(at);
  }
};

template <class Source, int TileRows>
INLINE void multiply_winograd_block(const int8_t* inputs, Source& source, Ints (&sums)[TileRows][2]) {
  UNROLL for (int word = 0; word < kBlockWords; ++word, inputs += 4) {
    if (ends_pair(word)) continue;
    Words w[4] = {};
    source.read(word, w);
    if (starts_pair(word)) source.read(word + 1, w + 2);
    UNROLL for (int row = 0; row < TileRows; ++row) {
      const Words a0 = broadcast_in_order(inputs + row * kBlock);
      if (starts_pair(word)) {
        const Words a1 = broadcast_in_order(inputs + row * kBlock + 4);
        UNROLL for (int half = 0; half < 2; ++half) sums[row][half] =
            add_pair(sums[row][half], a0, a1, w[half], w[2 + half]);
      } else {
        UNROLL for (int half = 0; half < 2; ++half) sums[row][half] = add_word(sums[row][half], a0, w[half]);
      }
    }
  }
}

// Minus what the tile gives for some columns of a row if all weights are zero.
INLINE int32_t winograd_start(const int8_t* block, int columns) {
  __m256i sums = {};
  for (; columns > 0; columns -= kBlock, block += Winograd::kRows * kBlock) {
    const __m256i inputs = load<__m256i>(block);
    const __m256i partners = _mm256_maskz_alignr_epi32(0b10010010, inputs, inputs, 7);
    const __m256i factors = _mm256_maskz_xor_epi32(0b10110110, partners, _mm256_set1_epi8(-128));
    sums = _mm256_dpbusd_epi32(sums, factors, inputs);
  }
  uint32_t start = 0;
  UNROLL for (int lane = 0; lane < 8; ++lane) start -= ((__v8su)sums)[lane];
  return start;
}

// The part of another panel that is prefetched with each block of this one.
struct Ahead {
  const char* at;
  int bytes;
  INLINE void prefetch() {
    PRAGMA(GCC unroll 1)
    for (int line = 0; line < bytes; line += 128) prefetch_to_l2(at + line), prefetch_to_l2(at + line + 64);
    at += bytes;
  }
};

template <int TileRows>
void multiply_winograd_tile(const int8_t* inputs, const GroupScale* rows, const Matmul& matmul) {
  Ints sums[TileRows][2];
  UNROLL for (int row = 0; row < TileRows; ++row) sums[row][0] = sums[row][1] = rows[row].starts - Ints{};
  Ahead ahead = {matmul.spans->ahead, matmul.ahead_bytes * kBlockWords};
  Stored weights = {matmul.spans->weights};
  PRAGMA(GCC unroll 1)
  for (int left = matmul.span_blocks; left > 0; --left) {
    ahead.prefetch();
    multiply_winograd_block(std::exchange(inputs, inputs + Winograd::kRows * kBlock), weights, sums);
  }
  Ints* const out = static_cast<Ints*>(matmul.sums);
  UNROLL for (int row = 0; row < TileRows; ++row) out[2 * row] = sums[row][0],
                                                          out[2 * row + 1] = sums[row][1];
}

template <size_t... Index>
constexpr auto winograd_tiles(std::index_sequence<Index...>) {
  return std::array{multiply_winograd_tile<Index + 1>...};
}

INLINE void Winograd::multiply(int rows, const Weight& weight, const Operand& operand, int first_row,
                               const Matmul& matmul) {
  static constexpr auto kTiles = winograd_tiles(std::make_index_sequence<kRows>());
  kTiles[rows - 1](operand_tile<Winograd>(operand, first_row, weight.padded_width),
                   operand.groups + first_row, matmul);
}

// A channel's excess is what the tile gives if all activations are zero.
void pack_winograd(const Weight& weight, int channel, float* row, const ScaleAndZero*) {
  pack_plain<Int8, 7>(weight, channel, row, nullptr);
  char* at = first_word(weight, channel);
  int32_t excess = 0;
  for (int word = 0; word < weight.padded_width / 4; ++word, at += kStepBytes) {
    if (!starts_pair(word)) store(at, load<uint32_t>(at) ^ 0x80808080);
    if (!ends_pair(word)) continue;
    UNROLL for (int i = 0; i < 4; ++i) excess += load<uint8_t>(at + i) * load<int8_t>(at + i - kStepBytes);
  }
  weight.sums[channel] = excess;
}

void prepare_winograd(const Weight& weight, const Rows& rows, const Norm& norm, const Operand& operand,
                      int first_row, int end_row, float* scratch) {
  prepare_plain<Winograd, 7>(weight, rows, norm, operand, first_row, end_row, scratch);
  for (int row = first_row; row < end_row; ++row) {
    const int8_t* tile = operand_tile<Winograd>(operand, row, weight.padded_width);
    operand.groups[row].starts = winograd_start(tile + row % Winograd::kRows * kBlock, weight.padded_width);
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
    Stored weights = {kZeros};
    multiply_winograd_block(reinterpret_cast<const int8_t*>(kZeros), weights, sums);
  }
  return 2.0 * rounds * Winograd::kRows * kStepBytes;
}

constexpr WeightFormat kWinogradFormats[] = {
    {"int7", kPanel, Winograd::kRows, 1, false, 8, 0, 7, 0, pack_winograd, nullptr, prepare_winograd,
     copy_winograd_row, multiply<Winograd>, burn_winograd},
};
