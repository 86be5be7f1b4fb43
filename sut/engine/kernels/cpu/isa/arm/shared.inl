// What all Arm processors share. The including file has defined kTileRows, and goes on to define `dot`.

constexpr int kLanes = 4;
#include "../vector.inl"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE bool any_at_least(Floats values, float bound) { return vmaxvq_u32(vcgeq_f32(values, splat(bound))); }
INLINE Floats rough_reciprocal(Floats values) {
  const Floats estimate = vrecpeq_f32(values);  // of 8 bits, which one step of Newton's method doubles
  return estimate * vrecpsq_f32(values, estimate);
}
INLINE Words look_up(const int8_t (&table)[16], Words bytes) {
  return (Words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)bytes);
}
INLINE Words widen_bytes(const char* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from)))));
}
#include "../exponent_bits.inl"

// Adds to each lane the products of its four signed bytes. `inputs` has the same word in every lane.
INLINE Ints dot(Ints sum, Words inputs, Words weights);

// Multiplies by one lane of a register. Filling all four would take a turn of a pipe that could multiply.
template <int PerWord>
struct ByElement : Widened<PerWord, kTileRows> {
  static INLINE Floats accumulate(Floats sum, Words inputs, Floats weights) {
    asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(weights), "w"(((Floats)inputs)[0]));
    return sum;
  }
};

using Float32 = ByElement<1>;

// The lowest byte of each word, and then the second of each.
INLINE uint8x8_t low_bytes(Floats words) {
  return vqtbl1_u8((uint8x16_t)words, uint8x8_t{0, 4, 8, 12, 1, 5, 9, 13});
}

// Bytes are signed on both sides, so activations need no offset.
struct Int8 {
  static constexpr int kPerWord = 4, kRows = kTileRows;
  using Value = int8_t;
  using Sum = Ints;
  static INLINE void put(Value* to, Floats values) {
    store(to, ((uint32x2_t)low_bytes(values + kRounder))[0]);
  }
  static INLINE Floats total(Sum sum, Ints) { return __builtin_convertvector(sum, Floats); }
  static INLINE Words widen(Words words, int) { return words; }
  static INLINE Sum accumulate(Sum sum, Words inputs, Words weights) { return dot(sum, inputs, weights); }
};

using Unsigned = Int8;  // expanded weights are small enough to pass for signed ones

// A 16-bit product is four times as dear as a byte's. So an activation is split into two signed digits, and
// four of them are stored as a word of low digits and a word of high ones.
struct Int16 {
  static constexpr int kPerWord = 4, kRows = kTileRows;
  using Value = int16_t;
  using Sum = Ints;
  static INLINE void put(Value* to, Floats values) {
    store(to, low_bytes(values + (kRounder + 128)) ^ uint8x8_t{128, 128, 128, 128});
  }
  static INLINE Floats total(Sum sum, Ints) { return __builtin_convertvector(sum, Floats); }
};

template <>
constexpr int kRegisterRows<Int16> = 0;  // digits.inl multiplies it

// Multiplies the low or the high digits alone.
template <int Place>
struct Digits : Int16 {
  struct Part {
    Words weights;
    bool wanted;
  };
  static INLINE Part widen(Words words, int part) { return {words, part == Place}; }
  static INLINE Sum accumulate(Sum sum, Words inputs, Part part) {
    return part.wanted ? dot(sum, inputs, part.weights) : sum;
  }
};
