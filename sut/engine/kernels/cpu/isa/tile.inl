// The register tile: a few rows of activations times a panel. All but grouped weights run on it.
// An output is summed in one fixed order, so it does not depend on the rows beside it.
#pragma once

// Where a row's value lies in a tile. Rows are interleaved by block, so the inner loop needs one pointer.
template <class F>
INLINE constexpr size_t tile_offset(int row, unsigned column) {
  return (size_t{column / kBlockColumns<F>} * F::kRows + row) * kBlockValues<F> + column % kBlockColumns<F>;
}

template <class F>
INLINE typename F::Value* operand_tile(const Operand& operand, int row, int padded_width) {
  return reinterpret_cast<typename F::Value*>(operand.data) +
         row / F::kRows * tile_offset<F>(0, padded_width);
}

INLINE char* first_word(const Weight& weight, int channel) {
  return weight.memory.get() + channel / kPanel * weight.panel_bytes + channel % kPanel * 4;
}

// Part of a panel, and memory to prefetch while it is multiplied.
struct Span {
  const char* weights;
  const char* ahead;
};

// The format F, with its prefetches going on to L1.
template <class F>
struct IntoL1 : F {
  static constexpr bool kIntoL1 = true;
};
template <class F, class = void>
constexpr bool kIntoL1 = false;
template <class F>
constexpr bool kIntoL1<F, std::enable_if_t<F::kIntoL1>> = true;

template <class F>
INLINE void prefetch_for(const void* address) {
  kIntoL1<F> ? __builtin_prefetch(address) : prefetch_to_l2(address);
}

template <class F>
INLINE void prefetch_step(const char* ahead) {
  UNROLL for (int at = 0; at < kStepBytes; at += 64) prefetch_for<F>(ahead + at);
}

struct Matmul {
  const Span* spans;
  int span_count, span_blocks;
  int ahead_bytes;  // how far the prefetch moves with each step
  void* sums;       // two vectors per row
  int sums_stride;  // in vectors; 2 in linear layers
};

// A word of one row's inputs, times both halves of a panel.
template <class F, class Weights>
INLINE void accumulate_both(typename F::Sum (&sums)[2], Words inputs, Weights left, Weights right) {
  if constexpr (kShortSums<F>) {
    F::accumulate_both(sums, inputs, left, right);
  } else {
    sums[0] = F::accumulate(sums[0], inputs, left);
    sums[1] = F::accumulate(sums[1], inputs, right);
  }
}

template <class F>
constexpr int kParts = sizeof(typename F::Value) * F::kPerWord / 4;  // words of inputs for one of weights
template <class F>
constexpr int kRowBytes = kBlockValues<F> * sizeof(typename F::Value);

// A word of each of a panel's channels, times what it meets in each row.
template <class F, int TileRows>
INLINE void multiply_step(typename F::Sum (&sums)[TileRows][2], const char* input, const char* weights) {
  UNROLL for (int part = 0; part < kParts<F>; ++part) {
    const auto left = F::widen(load<Words>(weights), part);
    const auto right = F::widen(load<Words>(weights + sizeof(Words)), part);
    UNROLL for (int row = 0; row < TileRows; ++row) {
      const Words word = load<uint32_t>(input + row * kRowBytes<F> + part * 4) - Words{};
      accumulate_both<F>(sums[row], word, left, right);
    }
  }
}

template <class F, int TileRows>
INLINE void multiply_tile(const typename F::Value* inputs, const Matmul& matmul) {
  using Sum = typename F::Sum;
  Sum sums[TileRows][2] = {};
  Sum* const out = static_cast<Sum*>(matmul.sums);
  const size_t ahead_bytes = matmul.ahead_bytes, stride = matmul.sums_stride;
  if constexpr (kShortSums<F>) {
    // Not memset: GCC makes a string instruction of that, which waits for all the stores before it.
    UNROLL for (int row = 0; row < TileRows; ++row) out[2 * row] = out[2 * row + 1] = Sum{};
  }
  unsigned column = 0;
  for (const Span* span = matmul.spans; span < matmul.spans + matmul.span_count; ++span) {
    const char *weights = span->weights, *ahead = span->ahead;
    for (int blocks = matmul.span_blocks; blocks > 0; --blocks, column += kBlock) {
      const char* block = reinterpret_cast<const char*>(inputs + tile_offset<F>(0, column));
      if constexpr (kShortSums<F>) {
        UNROLL for (int row = 0; row < TileRows; ++row) sums[row][0] = sums[row][1] =
            load<int32_t>(block + row * kRowBytes<F> + kBlock) - Ints{};
      }
      PRAGMA(GCC unroll 2)
      for (const char* input = block; input < block + kBlock * sizeof *inputs; input += kParts<F> * 4) {
        prefetch_step<F>(ahead);
        ahead += ahead_bytes;
        multiply_step<F>(sums, input, weights);
        weights += kStepBytes;
      }
      if constexpr (kShortSums<F>) {
        UNROLL for (int row = 0; row < TileRows; ++row) {
          const uint32_t factors = load<uint32_t>(block + row * kRowBytes<F> + kBlock + 4);
          out[2 * row] += F::widen_shorts(sums[row][0], factors);
          out[2 * row + 1] += F::widen_shorts(sums[row][1], factors);
        }
      }
    }
  }
  if constexpr (kShortSums<F>) return;
  UNROLL for (int row = 0; row < TileRows; ++row) {
    out[row * stride] = sums[row][0];
    out[row * stride + 1] = sums[row][1];
  }
}

template <class F, size_t... Index>
INLINE void multiply_rows(int rows, const typename F::Value* inputs, const Matmul& matmul,
                          std::index_sequence<Index...>) {
  static constexpr void (*kTiles[])(const typename F::Value*,
                                    const Matmul&) = {multiply_tile<F, Index + 1>...};
  kTiles[rows - 1](inputs, matmul);
}

template <class F>
void multiply_matrices(int rows, const typename F::Value* inputs, const Matmul& matmul);

template <class F>
INLINE void multiply_rows(int rows, const typename F::Value* inputs, const Matmul& matmul) {
  if constexpr (kRegisterRows<F> < F::kRows)
    if (rows > kRegisterRows<F>) return multiply_matrices<F>(rows, inputs, matmul);
  if constexpr (kRegisterRows < F >> 0)
    multiply_rows<F>(rows, inputs, matmul, std::make_index_sequence<kRegisterRows<F>>());
}
