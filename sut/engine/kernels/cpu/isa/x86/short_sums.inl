// The integer formats of x86 without VNNI. Its byte multiply gives 16-bit sums, and widening each of them
// would cost as much again. So they are added up in 16 bits, and widened once for a block or a group.

// The multiplies are written out, or the compiler regroups the additions and runs out of registers.

using Four = float __attribute__((vector_size(16)));

// One 16-bit sum takes a strand: the first two columns of every four, or the last two. Here the first two
// lanes get the first strand's, and the next two the second's.
INLINE Four sum_strands(Floats values) {
  if constexpr (kLanes > 8) values += exchange<kLanes / 2>(values, kEachLane);
  values += exchange<4>(values, kEachLane);
  values += exchange<1>(values, kEachLane);
  return load<Four>(&values);
}
INLINE Four max_strands(Floats values) {
  if constexpr (kLanes > 8) values = maximum(values, exchange<kLanes / 2>(values, kEachLane));
  values = maximum(values, exchange<4>(values, kEachLane));
  values = maximum(values, exchange<1>(values, kEachLane));
  return load<Four>(&values);
}
// The low 16 bits of each strand's whole number, in the first word.
INLINE __m128i strand_shorts(Four values) {
  return _mm_shufflelo_epi16(_mm_shuffle_epi32(_mm_cvtps_epi32(values), 0b10'00), 0b10'00);
}

// Keys and values meet 16-bit activations.
struct Int16 : ShortPairs<kTileRows> {
  static INLINE void put(Value* to, Floats values) { put_shorts<kOrder>(to, values); }
  static INLINE Sum accumulate(Sum sum, Words inputs, Words weights) {
    Words products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(inputs), "v"(weights));
    return sum;
  }
};
using Int8 = Int16;

struct Unsigned {
  static constexpr int kRows = kTileRows;
  using Value = int8_t;
  using Sum = Ints;
  static INLINE void put(Value* to, Floats values) { put_bytes(to, values); }
  static INLINE Floats total(Sum sum, Ints) { return __builtin_convertvector(sum, Floats); }
  static INLINE Words widen(Words words, int) { return words; }
  static INLINE Sum accumulate(Sum shorts, Words inputs, Words weights) {
    Words products;
    asm("vpmaddubsw %2, %3, %1\n\tvpaddw %1, %0, %0"
        : "+v"(shorts), "=&v"(products)
        : "v"(inputs), "v"(weights));
    return shorts;
  }
  // Both multiplies come first, which Zen 3 schedules better.
  static INLINE void accumulate_both(Sum (&shorts)[2], Words inputs, Words left, Words right) {
    Words products;
    asm("vpmaddubsw %3, %4, %2\n\tvpmaddubsw %3, %5, %3\n\tvpaddw %2, %0, %0\n\tvpaddw %3, %1, %1"
        : "+v"(shorts[0]), "+v"(shorts[1]), "=&v"(products), "+&v"(inputs)
        : "v"(left), "v"(right));
  }
  // AVX2's tile has no register to spare for the mask.
  static INLINE Words low_nibbles(Words words) {
    static constexpr Words kMask = 0x0f0f0f0f - Words{};
    if constexpr (kLanes == 8)
      asm("vpand %2, %1, %0" : "=x"(words) : "x"(words), "m"(kMask));
    else
      words &= kMask;
    return words;
  }
  // For 4-bit weights, each strand's sum starts at what takes their `middle` out of it. It may wrap on the
  // way, but it ends within `middle` times the sum of its inputs' magnitudes.
  static INLINE uint32_t starts(Floats input_sums, int middle) {
    return _mm_cvtsi128_si32(strand_shorts(sum_strands(input_sums) * static_cast<float>(-middle)));
  }
  // What the largest of a group of inputs must count as, for that to fit. Few groups are flat enough to need
  // it.
  static INLINE float bound_group(const float* values, int count, float largest, int most, int middle) {
    if (count / 2 * most * middle <= 0x7fff) return largest;
    const float steps = most / largest, room = 0x7fff / middle - count / 4;  // each of a strand may round up
    Floats sum = {};
    for (int i = 0; i < count; i += kLanes) sum += magnitude(load<Floats>(values + i)) * steps;
    const Four strands = sum_strands(sum);
    return largest * std::max(1.f, std::max(strands[0], strands[2]) / room);
  }
  static INLINE Sum widen_shorts(Sum shorts, uint32_t factors = 0x00010001) {
    Sum sum;
    asm("vpmaddwd %2, %1, %0" : "=v"(sum) : "v"(shorts), "v"(factors - Words{}));
    return sum;
  }
  // Signed weights, each with the one of eight inputs that `places` names. Their signs move to the inputs,
  // and two magnitudes then just fit a 16-bit sum.
  static INLINE Sum accumulate_picked(Sum sum, const char* inputs, Words places, Words weights) {
    Words products;
    asm("vpmaddubsw %2, %3, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(products)
        : "v"(times_signs(pick(inputs, places), weights)), "v"(magnitudes(weights)),
          "v"(0x00010001 - Words{}));
    return sum;
  }
};

// int8 in linear layers. A 16-bit sum takes a strand of one block. A dot product is at most the product of
// its vectors' lengths, so strands of weights and of activations are scaled to lengths whose product fits,
// and no input can overflow the sum. Weights carry an offset of 128. A row's block ends with what takes that
// out of each strand's sum, and with a whole-number factor for each: the scale of its own that gives back the
// precision lost to the bound.
struct Strands : Unsigned {
  static constexpr int kPerWord = 4;
  // Rounding adds at most 2 to each. No strand of 7-bit inputs is too long, so their factors are all 1.
  static constexpr float weight_length(int bits) { return bits == 8 ? 200 : 124; }
  static constexpr float input_length(int bits) { return bits == 8 ? 160 : 253; }
  static constexpr float kPairSum = 126.9f;  // more, rounded, saturates the multiply
  static constexpr int kVectors = kBlock / kLanes, kBlockBytes = kBlock + 8;

  // What the largest of some rotated weights must count as, for their strands to be short enough.
  template <int Bits>
  static INLINE float bound_weights(const float* rotated, int padded_width, float largest) {
    const float inverse = 1 / std::max(largest, 1e-20f);
    __m128 longest = {};
    for (int first = 0; first < padded_width; first += kBlock) {
      Floats squares = {};
      UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        const Floats x = load<Floats>(rotated + first + i) * inverse;
        squares = multiply_add(x, x, squares);
      }
      longest = _mm_max_ps(longest, sum_strands(squares));
    }
    return largest * std::max(1.f, std::sqrt(std::max(longest[0], longest[2])) *
                                       (most_steps(Bits) / weight_length(Bits)));
  }

  // A strand of sixteen values of the largest size gets the highest factor that a 32-bit sum can take.
  static INLINE float input_steps(int padded_width) {
    return (1 << 20) / padded_width * (0.999f * input_length(8) / 4);
  }

  // A block's factors take long to find. Finding all of a row's first, and parking each in its block, lets
  // that work overlap.
  template <int Bits>
  static INLINE void put_row(Value* to, const float* rotated, int padded_width, float steps,
                             const float* next_row) {
    constexpr int kBlockStride = kRows * kBlockBytes;
    Value* block = to;
    for (int first = 0; first < padded_width; first += kBlock, block += kBlockStride) {
      UNROLL for (int i = 0; i < kBlock; i += 16) __builtin_prefetch(next_row + first + i);
      Floats squares = {}, pairs = {};
      UNROLL for (int i = 0; i < kVectors; ++i) {
        const Floats x = load<Floats>(rotated + first + i * kLanes) * steps;
        squares = i ? multiply_add(x, x, squares) : x * x;
        const Floats pair = maximum(magnitude(x), magnitude(x + exchange<1>(x, kEachLane)));
        pairs = i ? maximum(pairs, pair) : pair;
      }
      const Four least = _mm_max_ps(_mm_sqrt_ps(sum_strands(squares)) * (1 / input_length(Bits)),
                                    max_strands(pairs) * (1 / kPairSum));
      store(block, least + 0.501f + kRounder - kRounder);
    }
    block = to;
    for (int first = 0; first < padded_width; first += kBlock, block += kBlockStride) {
      const Four factors = load<Four>(block);
      const Floats inverses = repeat(steps / factors);
      Floats x[kVectors];
      UNROLL for (int i = 0; i < kVectors; ++i) x[i] = load<Floats>(rotated + first + i * kLanes) * inverses;
      const __m256i bytes = to_bytes(x);
      store(block, bytes);
      // Neighbours add up to a word of both strands.
      const __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
      __m128i sum = _mm_add_epi16(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
      sum = _mm_add_epi16(sum, _mm_shuffle_epi32(sum, 0b11'10));
      sum = _mm_add_epi16(sum, _mm_shuffle_epi32(sum, 0b01));
      const __m128i starts = _mm_mullo_epi16(sum, _mm_set1_epi16(-128));
      _mm_storeu_si64(block + kBlock, _mm_unpacklo_epi32(starts, strand_shorts(factors)));
    }
  }
};

template <>
constexpr bool kShortSums<Unsigned> = true;
template <>
constexpr bool kShortSums<Strands> = true;
template <>
constexpr int kBlockValues<Strands> = Strands::kBlockBytes;
template <>
struct InLinearLayers<Int8> {
  using Type = Strands;
};
