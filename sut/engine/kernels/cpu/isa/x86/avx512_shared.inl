// What all AVX-512 processors share.

constexpr int kLanes = 16;
#include "../vector.inl"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE bool any_at_least(Floats values, float bound) {
  return _mm512_cmp_ps_mask(values, splat(bound), _CMP_GE_OQ);
}
INLINE int store_at_least(float* to, Floats values, float bound) {
  const __mmask16 kept = _mm512_cmp_ps_mask(values, splat(bound), _CMP_GE_OQ);
  store(to, _mm512_maskz_compress_ps(kept, values));
  return __builtin_popcount(kept);
}
INLINE Floats rough_reciprocal(Floats values) { return _mm512_rcp14_ps(values); }
INLINE Words look_up(const int8_t (&table)[16], Words bytes) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)bytes);
}
INLINE Words widen_bytes(const char* from) { return (Words)_mm512_cvtepu8_epi32(load<__m128i>(from)); }
INLINE Exponent split_exponent(Floats x) {
  return {x, _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
}
INLINE Floats shift_exponent(Floats values, const Exponent& exponent) {
  return _mm512_scalef_ps(values, exponent.whole);
}

constexpr int kTileRows = 12;  // 24 accumulators of the 32 registers

using Float32 = Widened<1, kTileRows>;

INLINE void put_bytes(void* to, Floats values) {
  store(to, _mm512_cvtepi32_epi8((__m512i)(values + kRounder)));
}

template <int Order>
INLINE void put_shorts(void* to, Floats values) {
  store(to, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(_mm512_permute_ps(values, Order))));
}
