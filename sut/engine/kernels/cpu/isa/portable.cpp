// Any little-endian processor: the compiler maps four-lane vectors to whatever it has.
#include "../kernels.h"

namespace {
bool supported() { return true; }

constexpr int kLanes = 4;
#include "vector.inl"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
INLINE bool any_at_least(Floats values, float bound) {
  const Ints reached = values >= bound;
  return reached[0] | reached[1] | reached[2] | reached[3];
}
INLINE Floats rough_reciprocal(Floats values) { return 1 / values; }
INLINE Words look_up(const int8_t (&table)[16], Words bytes) {
  int8_t found[sizeof bytes];
  store(found, bytes);
  for (int8_t& each : found) each = table[each];
  return load<Words>(found);
}
INLINE Words widen_bytes(const char* from) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Words);
}
#include "exponent_bits.inl"

using Float32 = Widened<1, 5>;
using BFloat16 = Widened<2, 5>;
using Int8 = Widened<4, 5>;
using Int16 = Int8;
using Unsigned = Int8;

#include "kernels.inl"
}  // namespace

const Isa kPortable = ISA_TABLE("portable", supported);
