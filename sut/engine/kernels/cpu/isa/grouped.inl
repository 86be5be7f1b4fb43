// Weights that stay compressed in memory, as int4, MXFP4 or sparse int8, until they are in registers.
// The rotation would fill in the zeros, and lose a checkpoint's own 4-bit values. Without it, activations get
// a scale for each group of columns, which confines an outlier to its group.

// What a vector of channels' unsigned weights stand for within one group: (weight - zero) * scale.
struct ScalesAndZeros {
  Floats scales, zeros;
};

template <class F = Unsigned>
INLINE Words low_nibbles(Words words) {
  if constexpr (kShortSums<F>)
    return F::low_nibbles(words);
  else
    return words & 0x0f0f0f0f;
}

// A panel of int4 is, for each group, a header word for each channel, and then words of eight weights.
// A header word is the scale, with the zero in place of its last eight bits.
struct Nibbles {
  static constexpr int kMiddle = kInt4Zero;  // the usual zero; no weight is further than this from it
  const char* at;
  INLINE ScalesAndZeros scales_and_zeros(int half) const {
    const Words words = load<Words>(at + half * sizeof(Words));
    return {(Floats)(words & ~0xffu), __builtin_convertvector((Ints)(words & 0xff), Floats)};
  }
  INLINE void begin_group() { advance(); }
  INLINE void begin_block() {}
  INLINE Words next(int half, bool odd_step) {
    const Words words = load<Words>(at + half * sizeof(Words));
    if (half && odd_step) advance();
    return low_nibbles(odd_step ? words >> 4 : words);
  }
  INLINE void advance() {
    UNROLL for (int line = 0; line < kStepBytes; line += 64) prefetch_to_l2(at + kCompressedAhead + line);
    at += kStepBytes;
  }
};

// A panel of MXFP4 is, for each group, an exponent byte for each channel, and then words as in int4. Twice a
// value is a whole number, which `Zero` makes unsigned.
template <int Zero>
struct Minifloats : Nibbles {
  static constexpr int kMiddle = Zero;
  static constexpr int8_t kDoubled[16] = {Zero,     Zero + 1,  Zero + 2, Zero + 3, Zero + 4, Zero + 6,
                                          Zero + 8, Zero + 12, Zero,     Zero - 1, Zero - 2, Zero - 3,
                                          Zero - 4, Zero - 6,  Zero - 8, Zero - 12};
  INLINE ScalesAndZeros scales_and_zeros(int half) const {
    return {(Floats)(widen_bytes(at + half * kLanes) << 23), splat(Zero)};
  }
  INLINE void begin_group() {
    prefetch_to_l2(at + kCompressedAhead);
    at += kPanel;
  }
  INLINE Words next(int half, bool odd_step) { return look_up(kDoubled, Nibbles::next(half, odd_step)); }
};

// A panel of sparse int8 is, for each block, a bit for each weight, and then those that are not zero.
struct Bitmasks {
  static constexpr int kMiddle = kSparseZero;
  const char *at, *masks = nullptr;
  INLINE ScalesAndZeros scales_and_zeros(int) const { return {splat(1), splat(kSparseZero)}; }
  INLINE void begin_group() {}
  INLINE void begin_block() {
    prefetch_to_l2(at + kCompressedAhead);
    prefetch_to_l2(at + kCompressedAhead + 64);
    masks = std::exchange(at, at + kBlock * kPanel / 8);
  }
  template <class F = Unsigned>  // only some instruction sets can expand
  INLINE Words next(int, bool) {
    const uint64_t mask = load<uint64_t>(std::exchange(masks, masks + 8));
    prefetch_to_l2(at + kCompressedAhead);
    return F::expand(mask, load<Words>(std::exchange(at, at + __builtin_popcountll(mask))));
  }
};

// A panel of 2:4 int8 is, for each block, a word of places for each channel, and then four words of weights.
// Those are the two that are kept of every four columns. Byte b of word w has its place in bits 2w of byte b.
struct Pairs {
  static constexpr int kMiddle = 0;
  const char* at;
  INLINE ScalesAndZeros scales_and_zeros(int) const { return {splat(1), splat(0)}; }
  INLINE void begin_group() {}
};
constexpr int kPairWords = kBlock / 8, kPairBlockBytes = (1 + kPairWords) * kStepBytes;

// As a linear layer sees any of them: the tile's sums come out as floats, with the groups' scales applied.
template <class PanelReader, class Multiplier = Unsigned>
struct Grouped {
  static constexpr int kPerWord = 4, kRows = Multiplier::kRows;
  using Reader = PanelReader;
  using Arithmetic = Multiplier;
  using Value = typename Multiplier::Value;
  using Sum = Floats;
  static INLINE Floats total(Sum sum, Ints) { return sum; }
};

struct Unrounded : Widened<4, Float32::kRows> {};

using Int4 = Grouped<Nibbles>;
using Mxfp4 = Grouped<Minifloats<12>>;
using Mxfp4Floats = Grouped<Minifloats<0>, Unrounded>;
// Machine::new_weight refuses a format that its instruction set has no reader for.
using Sparse = Grouped<std::conditional_t<kLanes == 16 && !kShortSums<Unsigned>, Bitmasks, Nibbles>>;
using TwoOfFour = Grouped<std::conditional_t<kShortSums<Unsigned>, Pairs, Nibbles>>;

template <class F>
constexpr bool kGrouped = false;
template <class Reader, class Multiplier>
constexpr bool kGrouped<Grouped<Reader, Multiplier>> = true;
template <class Reader, class Multiplier>
constexpr int kBlockColumns<Grouped<Reader, Multiplier>> = kBlockColumns<Multiplier>;

// [tile][group][row in tile]
template <class F>
INLINE GroupScale* tile_groups(const Weight& weight, const Operand& operand, int row) {
  return operand.groups + static_cast<size_t>(row - row % F::kRows) * weight.groups();
}

template <class F, class Reader, int TileRows>
INLINE void multiply_eight_columns(Reader& reader, const char* input, typename F::Sum (&sums)[TileRows][2]) {
  constexpr int kParts = sizeof(typename F::Value), kRowBytes = kBlockValues<F> * kParts;
  UNROLL for (int step = 0; step < 2; ++step) {
    const Words left_words = reader.next(0, step), right_words = reader.next(1, step);
    UNROLL for (int part = 0; part < kParts; ++part, input += 4) {
      const auto left = F::widen(left_words, part), right = F::widen(right_words, part);
      UNROLL for (int row = 0; row < TileRows; ++row)
          accumulate_both<F>(sums[row], load<uint32_t>(input + row * kRowBytes) - Words{}, left, right);
    }
  }
}

template <class F, class Reader, int TileRows>
INLINE void multiply_block(Reader& reader, const typename F::Value* block,
                           typename F::Sum (&sums)[TileRows][2]) {
  reader.begin_block();
  if constexpr (kShortSums<F> && kLanes == 8) {  // the one tile that is small enough to gain by unrolling
    UNROLL for (int column = 0; column < kBlock; column += 8)
        multiply_eight_columns<F>(reader, reinterpret_cast<const char*>(block + column), sums);
  } else {
    PRAGMA(GCC unroll 1)
    for (const auto* input = block; input < block + kBlock; input += 8)
      multiply_eight_columns<F>(reader, reinterpret_cast<const char*>(input), sums);
  }
}

// Nothing is expanded: a shuffle brings each weight its input, so the zeros are not multiplied either.
template <class F, int TileRows>
INLINE void multiply_pairs(Pairs& reader, const char* block, typename F::Sum (&sums)[TileRows][2]) {
  const char* at = std::exchange(reader.at, reader.at + kPairBlockBytes);
  UNROLL for (int line = 0; line < kPairBlockBytes; line += 64) prefetch_to_l2(at + kCompressedAhead + line);
  UNROLL for (int half = 0; half < 2; ++half, at += sizeof(Words)) {
    UNROLL for (int word = 0; word < kPairWords; ++word) {
      const Words places = (load<Words>(at) >> 2 * word & 0x03030303) | 0x04040000;
      const Words weights = load<Words>(at + (1 + word) * kStepBytes);
      UNROLL for (int row = 0; row < TileRows; ++row) sums[row][half] =
          F::accumulate_picked(sums[row][half], block + row * kBlock + 8 * word, places, weights);
    }
  }
}

// What a group's sum needs beside the weights' scale. Each costs as much as multiplying four more columns.
// To apply one that is not needed changes no bit of the result.
enum class Needs { nothing, input_scale, input_scale_and_zeros };

template <Needs N = Needs::input_scale_and_zeros>
INLINE void add_group(Floats& total, Floats sum, const ScalesAndZeros& weights, const GroupScale& inputs) {
  if (N == Needs::input_scale_and_zeros) sum = multiply_add(weights.zeros, splat(inputs.minus_sum), sum);
  total = multiply_add(sum, N == Needs::nothing ? weights.scales : weights.scales * inputs.scale, total);
}

// Sums start at what takes the weights' middle out of them. Short sums of 4-bit weights stay in 16 bits for a
// whole group.
template <class F, class Reader, Needs N, int TileRows>
void multiply_group_tile(const Weight& weight, const char* panel, const typename F::Value* inputs,
                         const GroupScale* groups, Floats (*out)[2]) {
  constexpr bool kPairs = std::is_same_v<Reader, Pairs>, kShort = kShortSums<F> && !kPairs;
  constexpr bool kMinifloats = std::is_same_v<Reader, Mxfp4::Reader>;
  const int group_blocks = (kMinifloats ? kMxGroup : weight.group) / kBlock;
  unsigned column = 0;
  Floats totals[TileRows][2];
  UNROLL for (auto& row : totals) row[0] = row[1] = Floats{};
  Reader reader = {};
  reader.at = panel;
  for (; column < static_cast<unsigned>(weight.padded_width); groups += F::kRows) {
    const Reader header = reader;
    reader.begin_group();
    typename F::Sum sums[TileRows][2] = {};
    if constexpr (Reader::kMiddle > 0) {
      UNROLL for (int row = 0; row < TileRows; ++row) sums[row][0] = sums[row][1] =
          __builtin_convertvector(groups[row].starts - Ints{}, typename F::Sum);
    }
    int blocks = group_blocks;
    do {
      if constexpr (kPairs)
        multiply_pairs<F>(reader, reinterpret_cast<const char*>(inputs + tile_offset<F>(0, column)), sums);
      else
        multiply_block<F>(reader, inputs + tile_offset<F>(0, column), sums);
      column += kBlock;
    } while (--blocks);
    UNROLL for (int half = 0; half < 2; ++half) {
      ScalesAndZeros stored = header.scales_and_zeros(half);
      stored.zeros -= Reader::kMiddle;
      UNROLL for (int row = 0; row < TileRows; ++row) {
        if constexpr (kShort) sums[row][half] = F::widen_shorts(sums[row][half]);
        add_group<N>(totals[row][half], F::total(sums[row][half], Ints{}), stored, groups[row]);
      }
    }
  }
  UNROLL for (int row = 0; row < TileRows; ++row) out[row][0] = totals[row][0], out[row][1] = totals[row][1];
}

template <class Reader>
void multiply_group_matrices(int rows, const Weight& weight, const char* panel, const int8_t* inputs,
                             const GroupScale* groups, Floats (*out)[2]);

// After the rotation one scale is enough, as in int8. But short sums must bound each group.
template <class F>
constexpr int kRotatedInputGroup = kShortSums<F> ? kMostGroup : 0;
template <class F>
INLINE bool one_scale_per_row(const Weight& weight) {
  return weight.rotated && !kRotatedInputGroup<F>;
}

// Calls `work` with the least that a weight's groups need, as a constant.
template <class Reader, class F, class Work>
INLINE void with_needs(const Weight& weight, const Work& work) {
  if constexpr (std::is_same_v<Reader, Nibbles>) {
    if (weight.has_zeros) return work(std::integral_constant<Needs, Needs::input_scale_and_zeros>());
    if constexpr (!kShortSums<F>)
      if (one_scale_per_row<F>(weight)) return work(std::integral_constant<Needs, Needs::nothing>());
  }
  work(std::integral_constant<Needs, Needs::input_scale>());
}

template <class F, class Reader, Needs N, size_t... Index>
INLINE void multiply_group_rows(int rows, const Weight& weight, const char* panel,
                                const typename F::Value* inputs, const GroupScale* groups, Floats (*out)[2],
                                std::index_sequence<Index...>) {
  static constexpr decltype(&multiply_group_tile<F, Reader, N, 1>) kTiles[] = {
      multiply_group_tile<F, Reader, N, Index + 1>...};
  constexpr int kMostRows = sizeof...(Index);
  static_assert(kRegisterRows<F> <= 2 * kMostRows);
  const int half = rows > kMostRows ? rows / 2 : 0;
  if (half) kTiles[half - 1](weight, panel, inputs, groups, out);
  kTiles[rows - half - 1](weight, panel, inputs + tile_offset<F>(half, 0), groups + half, out + half);
}

template <class F>
INLINE void multiply_groups(int rows, const Weight& weight, const char* panel, const Operand& operand,
                            int first_row, Floats (*out)[2]) {
  using A = typename F::Arithmetic;
  using Reader = typename F::Reader;
  const auto* inputs = operand_tile<F>(operand, first_row, weight.padded_width);
  const GroupScale* groups = tile_groups<F>(weight, operand, first_row);
  if constexpr (kRegisterRows<A> < A::kRows)
    if (rows > kRegisterRows<A>)
      return multiply_group_matrices<Reader>(rows, weight, panel, inputs, groups, out);
  constexpr auto kEachRow = std::make_index_sequence < std::is_base_of_v<Nibbles, Reader>
                                ? kFourBitRows<A>
                                : kRegisterRows < A >> ();
  with_needs<Reader, A>(weight, [&](auto needs) {
    multiply_group_rows<A, Reader, needs()>(rows, weight, panel, inputs, groups, out, kEachRow);
  });
}

// An activation and an int4 weight must add up within a byte, for the Winograd tile.
template <class Reader>
constexpr int kInputSteps = 127 - (std::is_same_v<Reader, Nibbles> ? kInt4Zero : 0);

// Like `rotate`, but it only copies.
INLINE float apply_gain(const float* values, const float* gain, int count, float* out) {
  Floats largest = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(values + i) * (gain ? load<Floats>(gain + i) : splat(1));
    store(out + i, x);
    largest = maximum(largest, magnitude(x));
  }
  return max_lanes(largest);
}

template <class Held>
void prepare_groups(const Weight& weight, const Rows& rows, const Norm& norm, const Operand& operand,
                    int first_row, int end_row, float* scratch) {
  using F = typename Held::Arithmetic;
  constexpr int kMiddle = Held::Reader::kMiddle, kSteps = kInputSteps<typename Held::Reader>;
  const float* gain = norm.gain.empty() ? nullptr : norm.gain.data();
  for (int row = first_row; row < end_row; ++row) {
    const float* values = rows.row(row);
    const float factor = gain && !norm.only_gain ? inverse_rms(values, rows.width, norm.epsilon) : 1;
    operand.scales[row] = weight.rotated ? factor / (kRotationGain * kRotationGain) : factor;
    typename F::Value* tile = operand_tile<F>(operand, row, weight.padded_width);
    GroupScale* group = tile_groups<F>(weight, operand, row) + row % F::kRows;
    const bool one_scale = one_scale_per_row<F>(weight);
    float largest = weight.rotated ? std::max(rotate(values, gain, weight.padded_width, scratch), 1e-20f) : 0;
    for (int first = 0; first < weight.padded_width; first += weight.group, group += F::kRows) {
      float* const aligned = scratch + first;
      if (!one_scale) {
        const float* own_gain = gain && !weight.rotated ? gain + first : nullptr;
        const float* from = weight.rotated ? aligned : values + first;
        largest = std::max(apply_gain(from, own_gain, weight.group, aligned), 1e-20f);
      }
      if constexpr (std::is_same_v<F, Unrounded>) {
        std::copy_n(aligned, kMxGroup, tile + tile_offset<F>(row % F::kRows, first));
        *group = {1, 0};
        continue;
      }
      if constexpr (kShortSums<F> && std::is_same_v<Held, Int4>)
        largest = F::bound_group(aligned, weight.group, largest, kSteps, kMiddle);
      Floats sum = {};
      for (int i = 0; i < weight.group; i += kLanes) {
        const Floats whole = nearest_whole(load<Floats>(aligned + i) * (kSteps / largest));
        F::put(tile + tile_offset<F>(row % F::kRows, first + i), whole);
        sum += whole;
      }
      const float total = sum_lanes(sum);
      // A NaN must reach a scale, since the sum may go unused. `rotate` has put it in `largest`.
      *group = {one_scale ? 1 : largest / kSteps + 0 * total, -total};
      if constexpr (kShortSums<F>)
        group->starts = F::starts(sum, kMiddle);
      else
        group->starts = std::isfinite(total) ? -kMiddle * static_cast<int>(total) : 0;
    }
    if (one_scale) operand.scales[row] *= largest / kSteps;
  }
}

INLINE Floats quantise(Floats values, const ScaleAndZero& quant, float top) {
  const Floats steps = maximum(values * (1 / quant.scale) + quant.zero, splat(0));
  return nearest_whole(steps < top ? steps : splat(top));
}

// Steps from -8 to 7, with the scale's sign putting the largest magnitude at the lower end. Clipping that a
// little usually serves all the others better. A lone outlier rotates to equal magnitudes, and needs -7 to 7.
INLINE ScaleAndZero best_scale(const float* values, int count, float largest) {
  Floats highest = {};
  for (int i = 0; i < count; i += kLanes) highest = maximum(highest, load<Floats>(values + i));
  const float range = std::max(largest, 1e-20f) * (max_lanes(highest) == largest ? -1 : 1);
  ScaleAndZero best = {};
  float least_error = INFINITY;
  for (int twentieths = kMostTwentieths; twentieths >= kLeastTwentieths; --twentieths) {
    const ScaleAndZero quant = {range * twentieths / 160, kInt4Zero};
    Floats squares = {};
    for (int i = 0; i < count; i += kLanes) {
      const Floats x = load<Floats>(values + i);
      const Floats error = x - (quantise(x, quant, 15) - quant.zero) * quant.scale;
      squares = multiply_add(error, error, squares);
    }
    // The whole range stands even if its error overflows, or huge weights would be packed as zeros.
    const float error = sum_lanes(squares);
    if (error < least_error || twentieths == kMostTwentieths) least_error = error, best = quant;
  }
  return best;
}

// `row` is padded. `stored` is null, or the scale and zero point that a checkpoint has for each group.
void pack_int4(const Weight& weight, int channel, float* row, const ScaleAndZero* stored) {
  char* to = first_word(weight, channel);
  weight.scales[channel] = 1;
  if (weight.rotated) rotate(row, nullptr, weight.padded_width, row);
  for (int group = 0; group < weight.groups(); ++group, row += weight.group) {
    const float largest = apply_gain(row, nullptr, weight.group, row);
    const ScaleAndZero quant = stored ? stored[group] : best_scale(row, weight.group, largest);
    store(to, (load<uint32_t>(&quant.scale) & ~0xffu) | static_cast<uint32_t>(quant.zero));
    to += kStepBytes;
    for (int i = 0; i < weight.group; i += kLanes)
      store(row + i, __builtin_convertvector(quantise(load<Floats>(row + i), quant, 15), Ints));
    for (int first = 0; first < weight.group; first += 8, to += kStepBytes) {
      uint32_t word = 0;
      UNROLL for (int i = 0; i < 8; ++i) word |= load<uint32_t>(row + first + i) << (i % 4 * 8 + i / 4 * 4);
      store(to, word);
    }
  }
}

// Overwrites the start of a padded row with signed bytes, in which a zero stays one.
INLINE const int8_t* narrow_unrotated(const Weight& weight, int channel, float* row,
                                      const ScaleAndZero* stored) {
  const float largest = std::max(apply_gain(row, nullptr, weight.padded_width, row), 1e-20f);
  const ScaleAndZero quant = {stored ? stored->scale : largest / 127, kSparseZero};
  weight.scales[channel] = quant.scale;
  int8_t* bytes = reinterpret_cast<int8_t*>(row);
  for (int i = 0; i < weight.padded_width; i += kLanes) {
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    const Floats whole = quantise(load<Floats>(row + i), quant, 255) - quant.zero;
    store(bytes + i, __builtin_convertvector(__builtin_convertvector(whole, Ints), Bytes));
  }
  return bytes;
}

// As dense bytes, which Machine::squeeze compresses once every channel is there.
void pack_sparse(const Weight& weight, int channel, float* row, const ScaleAndZero* stored) {
  const int8_t* bytes = narrow_unrotated(weight, channel, row, stored);
  char* to = first_word(weight, channel);
  for (int i = 0; i < weight.padded_width; i += 4, to += kStepBytes) std::memcpy(to, bytes + i, 4);
}

// The caller has seen that no four columns hold more than two weights.
void pack_pairs(const Weight& weight, int channel, float* row, const ScaleAndZero* stored) {
  const int8_t* bytes = narrow_unrotated(weight, channel, row, stored);
  char* to = first_word(weight, channel);
  for (int block = 0; block < weight.padded_width / kBlock; ++block, to += kPairBlockBytes) {
    uint32_t places = 0;
    UNROLL for (int four = 0; four < kBlock / 4; ++four, bytes += 4) {
      const int word = four / 2, byte = four % 2 * 2;
      const int first = !bytes[0] * (1 + !bytes[1]), last = 3 - !bytes[3] * (1 + !bytes[2]);
      char* pair = to + (1 + word) * kStepBytes + byte;
      pair[0] = bytes[first];
      pair[1] = last == first ? 0 : bytes[last];
      places |= static_cast<uint32_t>(first | last << 8) << (8 * byte + 2 * word);
    }
    store(to, places);
  }
}
