// What the machine can do at best, for benchmarks to compare with.

template <class F>
double burn_matrices(int rounds);

template <class F>
double burn_registers(int rounds) {
  constexpr int kChains = 2 * F::kRows, kProducts = 4 / sizeof(typename F::Value);
  volatile uint32_t unknown = 0;  // keeps the compiler from merging the chains or dropping them
  typename F::Sum sums[kChains];
  PRAGMA(GCC unroll 24)
  for (auto& sum : sums) sum = (typename F::Sum)(unknown - Words{});
  const auto weights = F::widen(unknown - Words{}, 0);
  for (int round = 0; round < rounds; ++round) {
    PRAGMA(GCC unroll 24)
    for (auto& sum : sums) sum = F::accumulate(sum, (Words)sum, weights);
  }
  PRAGMA(GCC unroll 24)
  for (auto& sum : sums) unknown = ((Words)sum)[0];
  return 2.0 * rounds * kChains * kLanes * kProducts;
}

template <class F>
double burn(int rounds) {
  if constexpr (kRegisterRows<F> < F::kRows)
    return burn_matrices<F>(rounds);
  else
    return burn_registers<F>(rounds);
}

// One stream is prefetched, as a matmul's is. Several are left to the processor, which may then read faster.
template <int Streams>
float read_streams(const char* memory, size_t bytes) {
  Words seen = {};
  for (size_t line = 0, length = bytes / Streams; line + 64 <= length; line += 64) {
    if (Streams == 1) prefetch_to_l2(memory + line + kStreamAhead);
    UNROLL for (int stream = 0; stream < Streams; ++stream) {
      UNROLL for (size_t at = 0; at < 64; at += sizeof(Words)) seen |=
          load<Words>(memory + stream * length + line + at);
    }
  }
  return sum_lanes((Floats)seen);
}

float read(const char* memory, size_t bytes, bool in_streams) {
  return in_streams ? read_streams<4>(memory, bytes) : read_streams<1>(memory, bytes);
}
