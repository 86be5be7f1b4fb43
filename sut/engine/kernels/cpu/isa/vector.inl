// Vectors of kLanes values. Included once per instruction set, which then defines the primitives below.

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));

constexpr int kPanel = 2 * kLanes;
constexpr int kStepBytes = kPanel * 4;  // one word of each of a panel's channels
constexpr int kBlock = kPageTokens;     // columns that the tile takes at a time
constexpr auto kEachLane = std::make_index_sequence<kLanes>();

INLINE Floats multiply_add(Floats a, Floats b, Floats c);
INLINE Floats maximum(Floats a, Floats b);
INLINE bool any_at_least(Floats values, float bound);
INLINE Floats rough_reciprocal(Floats values);                 // to 11 bits or better
INLINE Words look_up(const int8_t (&table)[16], Words bytes);  // each byte is below 16
INLINE Words widen_bytes(const char* from);                    // an unsigned one for each lane

// x = whole + fraction, with the fraction in [0, 1].
struct Exponent {
  Floats whole, fraction;
};
INLINE Exponent split_exponent(Floats x);
// values * 2^whole. Zero if x was far below -126; huge or infinite if far above 126.
INLINE Floats shift_exponent(Floats values, const Exponent& exponent);

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// For streams from memory: L2 can wait on more lines at once than L1.
INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// How far ahead, in bytes. Zen 3, the one AVX2 processor measured, reads a sixth slower if it looks further.
constexpr size_t kStreamAhead = kLanes == 8 ? 768 : 2048, kCompressedAhead = kLanes == 8 ? 2048 : 4096;

// The same for a lone tile. Zen 5 checks a draft of 4 to 8 rows a tenth slower if each row adds a full share.
INLINE size_t tile_ahead(int rows) {
  return kStreamAhead * (kLanes == 16 ? std::max(std::min(rows, 3), rows / 2) : rows);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats magnitude(Floats values) { return (Floats)((Words)values & 0x7fffffff); }

template <size_t... Lane>
INLINE Ints lane_numbers(std::index_sequence<Lane...>) {
  return Ints{static_cast<int>(Lane)...};
}

template <int Distance, size_t... Lane>
INLINE Floats exchange(Floats values, std::index_sequence<Lane...>) {
  return Floats{values[Lane ^ Distance]...};
}

template <int Distance = kLanes / 2>
INLINE float sum_lanes(Floats values) {
  values += exchange<Distance>(values, kEachLane);
  if constexpr (Distance > 1) return sum_lanes<Distance / 2>(values);
  return values[0];
}

template <int Distance = kLanes / 2>
INLINE float max_lanes(Floats values) {
  values = maximum(values, exchange<Distance>(values, kEachLane));
  if constexpr (Distance > 1) return max_lanes<Distance / 2>(values);
  return values[0];
}

// Adding this rounds a small number to a whole one and leaves it in the low bits.
constexpr float kRounder = 3 << 22;

// bfloat16 in the high half of each word, rounded to nearest even.
INLINE Words round_to_bfloat16(Floats values) {
  const Words bits = (Words)values;
  return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

// 2^x, with a relative error of 1e-7 if Precise and otherwise 1e-4.
template <bool Precise>
INLINE Floats power_of_two(Floats x) {
  static constexpr float kFine[] = {
      0.000216138082f, 0.00124673764f, 0.00967553263f, 0.0554852202f, 0.240229325f, 0.693147042f, 1};
  static constexpr float kCoarse[] = {0.0770580461f, 0.227645579f, 0.695122893f, 1};
  const float* terms = Precise ? kFine : kCoarse;
  const Exponent exponent = split_exponent(x);
  Floats power = splat(terms[0]);
  UNROLL for (int i = 1; i < (Precise ? 7 : 4); ++i) power =
      multiply_add(power, exponent.fraction, splat(terms[i]));
  return shift_exponent(power, exponent);
}

constexpr float kLog2E = 1.44269504f;

// x / (1 + 2^exponent)
template <bool Precise>
INLINE Floats damped(Floats x, Floats exponent) {
  const Floats divisor = 1 + power_of_two<Precise>(exponent);
  return Precise ? x / divisor : x * rough_reciprocal(divisor);
}

template <bool Precise>
INLINE Floats silu(Floats x) {
  return damped<Precise>(x, x * -kLog2E);
}

// In its tanh form, which is x * sigmoid(sqrt(8 / pi) * (x + 0.044715 x^3)).
template <bool Precise>
INLINE Floats gelu(Floats x) {
  constexpr float kSlope = -1.59576912f * kLog2E;
  return damped<Precise>(x, x * multiply_add(x * x, splat(0.044715f * kSlope), splat(kSlope)));
}

template <bool Precise>
INLINE Floats gated(Floats gate, Floats up, const Gate& kind) {
  if (!kind.limit) return (kind.gelu ? gelu<Precise>(gate) : silu<Precise>(gate)) * up;
  const Floats limit = splat(kind.limit);  // the comparisons let a NaN through
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up;
  return silu<Precise>(gate * kind.alpha) * (1 / kind.alpha) * ((up < -limit ? -limit : up) + 1);
}

constexpr float kRotationGain = 8;  // the square root of kRotation

// The Hadamard transform within each vector. They go through a stage together, which hides its latency.
template <int Distance = 1, int Count>
INLINE void hadamard_lanes(Floats (&vectors)[Count]) {
  const Floats signs = (lane_numbers(kEachLane) & Distance) != 0 ? splat(-1) : splat(1);
  UNROLL for (Floats& values : vectors) values =
      multiply_add(values, signs, exchange<Distance>(values, kEachLane));
  if constexpr (2 * Distance < kLanes) hadamard_lanes<2 * Distance>(vectors);
}

// The same across them.
template <int Count>
INLINE void hadamard_vectors(Floats (&vectors)[Count]) {
  UNROLL for (int distance = 1; distance < Count; distance *= 2) {
    UNROLL for (int i = 0; i < Count; ++i) {
      if (i & distance) continue;
      const Floats a = vectors[i], b = vectors[i + distance];
      vectors[i] = a + b;
      vectors[i + distance] = a - b;
    }
  }
}

// Gives them the same gain whatever the span's size, and returns each lane's largest magnitude.
template <int Size, int Count>
INLINE Floats store_rotated(Floats (&vectors)[Count], float* to, int stride) {
  Floats largest = {};
  UNROLL for (int i = 0; i < Count; ++i) {
    const Floats values = vectors[i] * (kRotationGain / std::sqrt(float{Size}));
    store(to + i * stride, values);
    largest = i ? maximum(largest, magnitude(values)) : magnitude(values);
  }
  return largest;
}

// Rotates as many spans of Size columns as there are, and leaves the rest to smaller spans. Returns each
// lane's largest magnitude, and adds any NaN to `spoilt`, since `maximum` may drop it.
template <int Size>
INLINE Floats rotate_spans(const float* values, const float* gain, int first, int end, float* rotated,
                           Floats& spoilt) {
  // The registers hold kNear neighbouring vectors, and then one of each kNear.
  constexpr int kNear = std::min(Size / kLanes, std::max(8, kRotation / kLanes));
  constexpr int kFar = Size / kLanes / kNear;
  Floats largest = {};
  for (; first + Size <= end; first += Size) {
    PRAGMA(GCC unroll 1)
    for (int at = first; at < first + Size; at += kNear * kLanes) {
      Floats near[kNear];
      UNROLL for (int i = 0; i < kNear; ++i) near[i] = load<Floats>(values + at + i * kLanes);
      if (gain) {
        UNROLL for (int i = 0; i < kNear; ++i) near[i] *= load<Floats>(gain + at + i * kLanes);
      }
      hadamard_lanes(near);
      hadamard_vectors(near);
      spoilt = multiply_add(near[0], Floats{}, spoilt);
      if constexpr (kFar == 1) {
        largest = maximum(largest, store_rotated<Size>(near, rotated + at, kLanes));
      } else {
        UNROLL for (int i = 0; i < kNear; ++i) store(rotated + at + i * kLanes, near[i]);
      }
    }
    for (int at = first; kFar > 1 && at < first + kNear * kLanes; at += kLanes) {
      Floats far[kFar];
      UNROLL for (int i = 0; i < kFar; ++i) far[i] = load<Floats>(rotated + at + i * kNear * kLanes);
      hadamard_vectors(far);
      largest = maximum(largest, store_rotated<Size>(far, rotated + at, kNear * kLanes));
    }
  }
  if constexpr (Size > kRotation)
    if (first < end)
      largest = maximum(largest, rotate_spans<Size / 2>(values, gain, first, end, rotated, spoilt));
  return largest;
}

// Rotates values * gain into `rotated`, which may be `values`, and returns the largest magnitude there. The
// rotation is a Hadamard transform, times kRotationGain. It spreads an outlier and is its own inverse.
INLINE float rotate(const float* values, const float* gain, int padded_width, float* rotated) {
  Floats spoilt = {};
  const Floats largest = rotate_spans<kMostRotation>(values, gain, 0, padded_width, rotated, spoilt);
  return max_lanes(largest) + sum_lanes(spoilt);  // an overflow may be in only one lane
}

// How rotated values become int8, and how those get back their size.
struct Quantiser {
  float steps, scale;
  INLINE explicit Quantiser(float largest, float most_steps = 127) {
    largest = std::max(largest, 1e-20f);
    steps = most_steps / largest;
    scale = largest * (1 / (most_steps * kRotationGain));
  }
};

// What an instruction set may change for one of its formats, which are described at `Widened`.
template <class F>
constexpr int kBlockColumns = kBlock;  // of one row, that lie together in a tile
template <class F>
constexpr int kBlockValues = kBlockColumns<F>;  // the room that they take
template <class F>
constexpr bool kShortSums = false;  // `accumulate` adds in 16 bits, and `widen_shorts` widens its sums
template <class F>
constexpr int kRegisterRows = F::kRows;  // a tile with more is multiplied by a matrix unit
template <class F>
constexpr int kFourBitRows = kRegisterRows<F>;  // a tile of 4-bit weights with more is multiplied in halves
template <class F>
constexpr bool kOwnTile = false;  // F::multiply takes the register tile's place
template <class F>
constexpr bool kMayFetchToL1 = false;  // attention does, if the processor is one that `has_deep_l1`
template <class F>
bool has_deep_l1();
template <class F>
struct InLinearLayers {
  using Type = F;
};

constexpr int most_steps(int bits) { return (1 << (bits - 1)) - 1; }

// Where int8's activations are held in more than a byte anyway, they get all the steps that a 32-bit sum can
// take.
template <class F, int Bits>
constexpr bool kWideInputs = Bits == 8 && sizeof(typename F::Value) > 1;

template <class F, int Bits = 8>
INLINE float input_steps(int padded_width) {
  if constexpr (kShortSums<F> && Bits == 8) return F::input_steps(padded_width);
  return kWideInputs<F, Bits> ? std::min(0x7fff, 0x7fffffff / (127 * padded_width)) : most_steps(Bits);
}

INLINE Floats nearest_whole(Floats values) { return values + kRounder - kRounder; }

struct Narrowed {
  float scale;
  int32_t sum;  // of the int8 values
};

// Overwrites the start of a rotated row with its int8 values.
INLINE Narrowed narrow_rotated(float* row, int padded_width, const Quantiser& quantiser) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  char* bytes = reinterpret_cast<char*>(row);
  Floats sum = {};
  for (int i = 0; i < padded_width; i += kLanes) {
    const Floats whole = nearest_whole(load<Floats>(row + i) * quantiser.steps);
    store(bytes + i, __builtin_convertvector(__builtin_convertvector(whole, Ints), Bytes));
    sum += whole;
  }
  const float total = sum_lanes(sum);
  return {quantiser.scale, std::isfinite(total) ? static_cast<int32_t>(total) : 0};
}

// Overwrites the start of a padded row with the same row in the format that has PerWord values to a word.
template <int PerWord, class F = void, int Bits = 8>
INLINE Narrowed narrow(float* row, int padded_width) {
  char* bytes = reinterpret_cast<char*>(row);
  if constexpr (PerWord == 2) {
    using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
    for (int i = 0; i < padded_width; i += kLanes)
      store(bytes + 2 * i, __builtin_convertvector(round_to_bfloat16(load<Floats>(row + i)) >> 16, Halves));
  } else if constexpr (PerWord == 4) {
    float largest = rotate(row, nullptr, padded_width, row);
    if constexpr (kShortSums<F>) largest = F::template bound_weights<Bits>(row, padded_width, largest);
    return narrow_rotated(row, padded_width, Quantiser(largest, most_steps(Bits)));
  }
  return {1, 0};
}

// What RMSNorm multiplies by. `values` is padded with zeros to whole vectors.
INLINE float inverse_rms(const float* values, int count, float epsilon) {
  Floats squares[2] = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(values + i), sum = multiply_add(x, x, squares[0]);
    squares[0] = squares[1];
    squares[1] = sum;
  }
  const float mean = sum_lanes(squares[0] + squares[1]) / count;
  // After an overflow the factor would be 0, and the row would go on as plausible zeros.
  return std::isfinite(mean) ? 1 / std::sqrt(mean + epsilon) : NAN;
}

// How one number format is multiplied. An instruction set names its own Float32, BFloat16, Int8, Int16
// (int8 weights with 16-bit activations) and Unsigned (expanded weights with signed bytes), each with:
//   kPerWord, kRows    weights in a 32-bit word; rows in a register tile
//   Value, put         an activation as the tile reads it; rounding and storing a vector of them
//   Sum, total         the accumulator; its value as floats, given the sums of the int8 weights
//   widen, accumulate  one part of a word of weights; adding its product with a word of activations
// This one serves any format that the processor has no instruction for, by widening its weights to float32.
template <int PerWord, int TileRows>
struct Widened {
  static constexpr int kPerWord = PerWord, kRows = TileRows;
  using Value = float;
  using Sum = Floats;
  static INLINE void put(Value* to, Floats values) {
    store(to, PerWord == 4 ? nearest_whole(values) : values);
  }
  static INLINE Floats total(Sum sum, Ints) { return sum; }
  static INLINE Floats widen(Words words, int part) {
    if constexpr (PerWord == 1) return (Floats)words;
    if constexpr (PerWord == 2) return (Floats)(part ? words & 0xffff0000 : words << 16);
    return __builtin_convertvector((Ints)(words << (24 - 8 * part)) >> 24, Floats);
  }
  static INLINE Sum accumulate(Sum sum, Words inputs, Floats weights) {
    return multiply_add((Floats)inputs, weights, sum);
  }
};

// What Int16 needs apart from its instructions. Shifts widen a word's even bytes and then its odd ones, so
// each four activations are stored in the order 0, 2, 1, 3.
template <int TileRows>
struct ShortPairs {
  static constexpr int kPerWord = 4, kRows = TileRows;
  using Value = int16_t;
  using Sum = Ints;
  using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
  static constexpr int kOrder = 0b11'01'10'00;
  static INLINE Floats total(Sum sum, Ints) { return __builtin_convertvector(sum, Floats); }
  static INLINE Words widen(Words words, int part) {
    return (Words)((Shorts)(part ? words : words << 8) >> 8);
  }
};
