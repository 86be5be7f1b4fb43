// AVX2 with FMA: Haswell, Zen and later.
#include "../../kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

namespace {
bool supported() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

BEGIN_TARGET("avx2,fma")
constexpr int kLanes = 8;
#include "../vector.inl"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE bool any_at_least(Floats values, float bound) {
  return _mm256_movemask_ps(_mm256_cmp_ps(values, splat(bound), _CMP_GE_OQ));
}
INLINE Floats rough_reciprocal(Floats values) { return _mm256_rcp_ps(values); }
// Written out, so that the table takes no register between its uses.
INLINE Words look_up(const int8_t (&table)[16], Words bytes) {
  Words found;
  asm("vbroadcasti128 %2, %0\n\tvpshufb %1, %0, %0" : "=&x"(found) : "x"(bytes), "m"(table));
  return found;
}
INLINE Words widen_bytes(const char* from) { return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
#include "../exponent_bits.inl"

constexpr int kTileRows = 6;  // 12 accumulators of the 16 registers

using Float32 = Widened<1, kTileRows>;
using BFloat16 = Widened<2, kTileRows>;

INLINE __m128i to_shorts(Floats values) {
  const __m256i ints = _mm256_cvtps_epi32(values);
  return _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
}
INLINE void put_bytes(void* to, Floats values) {
  const __m128i shorts = to_shorts(values);
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}
INLINE Floats repeat(__m128 four) { return _mm256_set_m128(four, four); }
INLINE __m256i to_bytes(const Floats (&block)[4]) {
  const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(block[0]), _mm256_cvtps_epi32(block[1])),
                high = _mm256_packs_epi32(_mm256_cvtps_epi32(block[2]), _mm256_cvtps_epi32(block[3]));
  return _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high),
                                     _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
template <int Order>
INLINE void put_shorts(void* to, Floats values) {
  store(to, to_shorts(_mm256_permute_ps(values, Order)));
}
INLINE Words pick(const char* eight, Words places) {
  return (Words)_mm256_shuffle_epi8(_mm256_set1_epi64x(load<int64_t>(eight)), (__m256i)places);
}
INLINE Words times_signs(Words bytes, Words signs) {
  return (Words)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs);
}
INLINE Words magnitudes(Words bytes) { return (Words)_mm256_abs_epi8((__m256i)bytes); }

#include "short_sums.inl"
// The kernels build on its formats.
#include "../kernels.inl"
END_TARGET
}  // namespace

const Isa kAvx2 = ISA_TABLE("avx2", supported);
#endif
