// int4 by trellis-coded quantisation. Four bits choose among 32 levels, with the help of the two codes before
// them. That errs a quarter to a third less than 16 even levels with a scale for each group. The levels are
// int7's values, and a channel has one scale, so a decoded panel runs on int7's tile.
//
// Every fourth column of a channel forms a chain. A code is three bits u and a bit c, and stands for level
// 4 u + 2 (c ^ c2) + c1, where c1 and c2 are the chain's last two c, or zero. A byte holds two codes of a
// chain, from its lowest bit up as u, c, c, u.

constexpr int8_t kTrellisLevels[16] = {1, 3, 5, 7, 9, 12, 14, 17, 19, 22, 25, 29, 33, 39, 47, 59};
// The levels were fitted to normal values with the first of these as their deviation. A channel's largest
// value gets at most the second.
constexpr float kTrellisMeanSteps = 19, kTrellisMostSteps = 80;

constexpr int trellis_level(int u, int c, int c1, int c2) {
  const int rank = 4 * u + 2 * (c ^ c2) + c1;
  return rank < 16 ? -kTrellisLevels[15 - rank] : kTrellisLevels[rank - 16];
}

// For a byte's first and second code, as signed and unsigned weights. TrellisReader makes the index.
alignas(64) constexpr auto kTrellisTables = [] {
  std::array<std::array<std::array<uint8_t, 64>, 2>, 2> tables = {};
  for (int i = 0; i < 64; ++i)
    for (int offset = 0; offset < 2; ++offset) {
      tables[0][offset][i] = 128 * offset + trellis_level(i & 7, i >> 3 & 1, i >> 5, i >> 4 & 1);
      tables[1][offset][i] = 128 * offset + trellis_level(i >> 2 & 7, i >> 1 & 1, i & 1, i >> 5);
    }
  return tables;
}();

// Takes these bits of each byte from `other`. Written out, so that the mask takes no register.
template <uint32_t Bits>
INLINE Words with_bits(Words own, Words other) {
  static constexpr uint32_t kMask = Bits * 0x01010101;
  asm volatile("vpternlogd $0xd8, %2%{1to16%}, %1, %0" : "+v"(own) : "v"(other), "m"(kMask));
  return own;
}

// By the low six bits of each byte. Written out, so that nothing else is compiled for VBMI.
INLINE Words look_up_bytes(const std::array<uint8_t, 64>& table, Words index) {
  Words found;
  asm volatile("vpermb %2, %1, %0" : "=v"(found) : "v"(index), "m"(table));
  return found;
}

// Decodes a panel for the Winograd tile. If it `Keeps` the weights, later tiles need not decode them again.
template <bool Keeps>
struct TrellisReader {
  static constexpr bool kMixed = false;
  const char *at, *ahead;
  size_t ahead_bytes;
  Words* kept;
  Words before[2] = {};  // has the last byte's two c in bits 4 and 5
  Words second[2] = {};  // the index of a byte's second code
  INLINE TrellisReader(const Matmul& matmul)
      : at(matmul.spans->weights),
        ahead(matmul.spans->ahead),
        ahead_bytes(matmul.ahead_bytes),
        kept(Keeps ? expanded_panel(matmul.span_blocks * kBlockBytes) : nullptr) {}
  INLINE void read(int word, Words* halves) {
    UNROLL for (int half = 0; half < 2; ++half) {
      Words index = second[half];
      if (word % 2 == 0) {
        const Words codes = load_in_order(std::exchange(at, at + sizeof(Words)));
        index = with_bits<0x30>(codes, before[half]);
        second[half] = with_bits<0x20>(codes >> 3, before[half]);
        before[half] = codes << 1;
      }
      halves[half] = look_up_bytes(kTrellisTables[word % 2][!starts_pair(word)], index);
      if (Keeps) *kept++ = halves[half];
    }
    if (word % 2) prefetch_step<Fetch::dense>(kStreamAhead + std::exchange(ahead, ahead + ahead_bytes));
  }
};

// What a TrellisReader has kept. It has two words for each word of the panel that is prefetched.
struct Kept : Stored<Fetch::sparse> {
  INLINE Kept(const Matmul& matmul)
      : Stored(reinterpret_cast<char*>(expanded_panel(0)), matmul.spans->ahead,
               divide_up(matmul.ahead_bytes, 2)) {}
};

struct Trellis : Winograd {
  static INLINE void multiply(int rows, const Weight&, const Operand& operand, int first_row,
                              const Matmul& matmul, bool is_first) {
    const bool is_lone = matmul.ahead_bytes == kStepBytes;
    if (is_first && !is_lone)
      return multiply_winograd_tile<TrellisReader<true>, kRows>(operand, first_row, matmul);
    const auto& tiles = is_lone ? kWinogradTiles<TrellisReader<false>> : kWinogradTiles<Kept>;
    tiles[rows - 1](operand, first_row, matmul);
  }
};

template <>
constexpr bool kOwnTile<Trellis> = true;

template <int Order>
INLINE Words in_fours(Words words) {
  return (Words)_mm512_permute_ps((Floats)words, Order);
}

// Viterbi's search, with a lane for each of four states in each of four chains. A state is 2 c + c1. Replaces
// each four values by a byte for each lane: 16 u plus the lane before, on the best path into it. Returns the
// paths' errors.
INLINE Words search_trellis(float* row, int count, float steps) {
  constexpr int kFine = 8;  // values are rounded to this fraction of a step, which leaves room for u below it
  Ints levels[8];
  for (int u = 0; u < 8; ++u)
    for (int lane = 0; lane < kLanes; ++lane)
      levels[u][lane] = kFine * trellis_level(u, lane % 4 / 2, lane % 2, 0) + u;
  Words errors = lane_numbers(kEachLane) % 4 == 0 ? Words{} : Words{} + (1u << 31);
  const Words lanes = (Words)lane_numbers(kEachLane), before = lanes / 4 * 4 + lanes % 2 * 2;  // if c2 is 0
  for (float* four = row; four < row + count; four += 4) {
    const Floats values = _mm512_permutexvar_ps((__m512i)(lane_numbers(kEachLane) / 4),
                                                _mm512_castps128_ps512(load<__m128>(four)));
    const Ints x = (Ints)_mm512_cvtps_epi32(values * (steps * kFine));
    Ints nearest = levels[0];
    UNROLL for (int u = 1; u < 8; ++u) nearest =
        x > (levels[u - 1] + levels[u]) / 2 - u ? levels[u] : nearest;
    const Words u = (Words)nearest % kFine, gaps = (Words)x - ((Words)nearest - u), squares = gaps * gaps;
    const Words by_zero = in_fours<0b10'00'10'00>(errors) + squares;
    const Words by_one = in_fours<0b11'01'11'01>(errors) + in_fours<0b01'00'11'10>(squares);
    errors = by_one < by_zero ? by_one : by_zero;
    const Words step = by_one < by_zero ? in_fours<0b01'00'11'10>(16 * u) + 1 : 16 * u;
    store(four, _mm512_cvtepi32_epi8((__m512i)(step | before)));
  }
  return errors;
}

void pack_trellis(const Weight& weight, int channel, float* row, const ScaleAndZero*) {
  const int count = weight.padded_width;
  const float largest = std::max(rotate(row, nullptr, count, row), 1e-20f);
  Floats shares = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(row + i) * (1 / largest);
    shares = multiply_add(x, x, shares);
  }
  const float squares = sum_lanes(shares);
  const float steps = std::min(kTrellisMeanSteps / std::sqrt(squares / count), kTrellisMostSteps) / largest;
  const Words errors = search_trellis(row, count, steps);

  // Only the first word of these vectors counts. It has a byte for each chain.
  int ends[4] = {0, 4, 8, 12};
  for (int lane = 0; lane < kLanes; ++lane)
    if (errors[lane] < errors[ends[lane / 4]]) ends[lane / 4] = lane;
  Words lanes = Words{} + (ends[0] | ends[1] << 8 | ends[2] << 16 | ends[3] << 24), later = {}, codes = {};
  Ints excess = {}, level_squares = {};
  char* const to = first_word(weight, channel);
  for (int first = count / 4 - kBlockWords; first >= 0; first -= kBlockWords) {
    UNROLL for (int word = kBlockWords - 1; word >= 0; --word) {
      const Words step = look_up(reinterpret_cast<int8_t(*)[16]>(row)[first + word], lanes);
      const Words index = with_bits<0x08>(with_bits<0x30>(step >> 4, step << 4), lanes << 2);
      const Words level = look_up_bytes(kTrellisTables[0][0], index),
                  size = (Words)_mm512_abs_epi8((__m512i)level);
      if (starts_pair(word)) excess = add_word(excess, level, later ^ 0x80808080);  // as in pack_winograd
      level_squares = add_word(level_squares, size, size);
      if (word % 2)
        codes = with_bits<0x10>(step << 1, lanes << 3);
      else
        store(to + (first + word) / 2 * kStepBytes, with_bits<0x0f>(codes, index)[0]);
      later = level, lanes = step;
    }
  }
  // The channel keeps its length. The scale of least error would shrink every layer's output.
  weight.scales[channel] = largest * std::sqrt(squares / level_squares[0]) / kRotationGain;
  weight.sums[channel] = excess[0];
}
