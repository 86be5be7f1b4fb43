// AVX-512 with VNNI and BF16: Zen 4, Cooper Lake, Sapphire Rapids and later.
#include "../../kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

namespace {
bool supported() { return kAvx512Vnni.supported() && __builtin_cpu_supports("avx512bf16"); }

// Without prfchw, a prefetch for writing compiles to one for reading.
BEGIN_TARGET("popcnt,prfchw,avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
#include "avx512_shared.inl"
#include "vnni.inl"

// The groups' totals then stay in registers too. Chosen on Zen 4, which has idle pipes to unpack twice on.
template <>
constexpr int kFourBitRows<Unsigned> = kTileRows / 2;

// Zen 5 waits on several times as many lines in L1 as other processors. AMD's earlier ones lack VP2INTERSECT.
template <>
constexpr bool kMayFetchToL1<Int8> = true;
template <>
bool has_deep_l1<Int8>() {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
}

struct BFloat16 {
  static constexpr int kPerWord = 2, kRows = kTileRows;
  using Value = uint16_t;
  using Sum = Floats;
  static INLINE void put(Value* to, Floats values) { store(to, _mm512_cvtneps_pbh(values)); }
  static INLINE Floats total(Sum sum, Ints) { return sum; }
  static INLINE Words widen(Words words, int) { return words; }
  static INLINE Sum accumulate(Sum sum, Words inputs, Words weights) {
    return _mm512_dpbf16_ps(sum, (__m512bh)inputs, (__m512bh)weights);
  }
};

#include "../kernels.inl"
// This builds on them.
#include "winograd.inl"
END_TARGET
}  // namespace

const Isa kAvx512 = ISA_TABLE("avx512", supported, {kWinogradFormats, std::size(kWinogradFormats)});
#endif
