// AVX-512 without VNNI: Skylake.
#include "../../kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

namespace {
bool supported() {
  return kAvx2.supported() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#include "avx512_shared.inl"

using BFloat16 = Widened<2, kTileRows>;

INLINE Floats repeat(__m128 four) { return _mm512_broadcast_f32x4(four); }
INLINE __m256i to_bytes(const Floats (&block)[2]) {
  return _mm256_set_m128i(_mm512_cvtepi32_epi8(_mm512_cvtps_epi32(block[1])),
                          _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(block[0])));
}
INLINE Words pick(const char* eight, Words places) {
  return (Words)_mm512_shuffle_epi8(_mm512_set1_epi64(load<int64_t>(eight)), (__m512i)places);
}
INLINE Words times_signs(Words bytes, Words signs) {
  return (Words)_mm512_mask_sub_epi8((__m512i)bytes, _mm512_movepi8_mask((__m512i)signs), __m512i{},
                                     (__m512i)bytes);
}
INLINE Words magnitudes(Words bytes) { return (Words)_mm512_abs_epi8((__m512i)bytes); }

#include "short_sums.inl"
// The kernels build on its formats.
#include "../kernels.inl"
END_TARGET
}  // namespace

const Isa kAvx512Bw = ISA_TABLE("avx512-bw", supported);
#endif
