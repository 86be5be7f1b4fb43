// The kernels on a matrix unit: tiles 0 to 3 hold 32 x 32 sums, 4 and 5 the rows, and 6 and 7 a panel.
// Integer sums are exact, so VNNI can take the few rows for which it is faster. AMX adds floats in an order
// of its own, so in bfloat16 it takes any number of rows, or tokens would depend on the batch.

constexpr int kMatrixRows = 16, kMatrixBytes = 64;

struct Int8 : vnni::Int8 {
  static constexpr int kRows = 2 * kMatrixRows;
};

struct Unsigned : vnni::Unsigned {
  static constexpr int kPerWord = 4, kRows = 2 * kMatrixRows;
};

struct BFloat16 {
  static constexpr int kPerWord = 2, kRows = 2 * kMatrixRows;
  using Value = uint16_t;
  using Sum = Floats;
  static INLINE void put(Value* to, Floats values) { put_bfloat16(to, values); }
  static INLINE Floats total(Sum sum, Ints) { return sum; }
};

// Softmax's weights, which are never negative. AMX has no 16-bit product, so a row's block is stored as two
// rows of bytes, the low ones and the high ones. `to` lies in a block that is aligned to its 64 bytes.
struct Int16 : ShortPairs<2 * kMatrixRows> {
  static INLINE void put(Value* to, Floats values) {
    char* low = reinterpret_cast<char*>(to) - reinterpret_cast<uintptr_t>(to) % kMatrixBytes / 2;
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    const Words whole = (Words)(values + kRounder);
    store(low, __builtin_convertvector(whole, Bytes));
    store(low + kBlock, __builtin_convertvector(whole >> 8, Bytes));
  }
};

template <>
constexpr int kBlockColumns<Int8> = kMatrixBytes;
template <>
constexpr int kBlockColumns<Unsigned> = kMatrixBytes;
template <>
constexpr int kRegisterRows<Int8> = 4;
template <>
constexpr int kRegisterRows<Unsigned> = vnni::Unsigned::kRows;  // each group costs AMX a store of its sums
template <>
constexpr int kRegisterRows<BFloat16> = 0;
template <>
constexpr int kRegisterRows<Int16> = 0;

#include "../kernels.inl"

// GCC's intrinsics do not say which memory they use, and it drops or moves the accesses around them.
INLINE void expose(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

struct alignas(64) Shapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
};

// For products of `Bytes` of each row at a time. Loading shapes is slow, and another library may have loaded
// its own on this thread, so they are compared first.
template <int Bytes>
INLINE void shape_tiles() {
  static constexpr Shapes kWanted = {
      1, 0, {}, {64, 64, 64, 64, Bytes, Bytes, 64, 64}, {16, 16, 16, 16, 16, 16, Bytes / 4, Bytes / 4}};
  Shapes loaded;
  _tile_storeconfig(&loaded);
  expose(&loaded);
  if (std::memcmp(&loaded, &kWanted, sizeof loaded) == 0) return;
  expose(&kWanted);
  _tile_loadconfig(&kWanted);
}

INLINE void zero_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

// Tiles are named by literals, so this cannot be a function.
#define ADD_PRODUCT(F, sums, inputs, weights)         \
  if constexpr (std::is_same_v<F, BFloat16>) {        \
    _tile_dpbf16ps(sums, inputs, weights);            \
  } else if constexpr (std::is_same_v<F, Unsigned>) { \
    _tile_dpbsud(sums, inputs, weights);              \
  } else {                                            \
    _tile_dpbusd(sums, inputs, weights);              \
  }

// Whatever lies in the rest of a matrix's 16 rows is multiplied too, and its sums are dropped.
template <class F>
INLINE void add_products(int rows, const void* inputs, size_t row_bytes, const void* weights) {
  expose(inputs), expose(weights);
  _tile_loadd(4, inputs, row_bytes);
  _tile_loadd(6, weights, kStepBytes);
  ADD_PRODUCT(F, 0, 4, 6)
  _tile_loadd(7, static_cast<const Words*>(weights) + 1, kStepBytes);
  ADD_PRODUCT(F, 1, 4, 7)
  if (rows > kMatrixRows) {
    _tile_loadd(5, static_cast<const char*>(inputs) + kMatrixRows * row_bytes, row_bytes);
    ADD_PRODUCT(F, 2, 5, 6)
    ADD_PRODUCT(F, 3, 5, 7)
  }
  expose(weights);
}

// Writes whole matrices. The stride is in vectors.
INLINE void store_sums(int rows, Ints* to, size_t stride = 2) {
  _tile_stored(0, to, stride * sizeof *to);
  _tile_stored(1, to + 1, stride * sizeof *to);
  if (rows > kMatrixRows) {
    _tile_stored(2, to + kMatrixRows * stride, stride * sizeof *to);
    _tile_stored(3, to + kMatrixRows * stride + 1, stride * sizeof *to);
  }
  expose(to);
}

// Leaves the sums in the tiles. Those of Int16 are two for each row.
template <class F>
INLINE void add_spans(int rows, const typename F::Value* inputs, const Matmul& matmul) {
  constexpr int kSteps = kBlockColumns<F> / F::kPerWord, kBytes = 4 * kSteps;
  shape_tiles<kBytes>();
  zero_sums();
  for (const Span* span = matmul.spans; span < matmul.spans + matmul.span_count; ++span) {
    const char *weights = span->weights, *ahead = span->ahead;
    for (int left = matmul.span_blocks * kBlock; left > 0; left -= kBlockColumns<F>) {
      add_products<F>(rows, inputs, kBytes, weights);
      for (int at = 0; at < kSteps * matmul.ahead_bytes; at += 64) prefetch_to_l2(ahead + at);
      ahead += kSteps * matmul.ahead_bytes;
      weights += kSteps * kStepBytes;
      inputs += F::kRows * kBlockValues<F>;
    }
  }
}

template <class F>
void multiply_matrices(int rows, const typename F::Value* inputs, const Matmul& matmul) {
  Ints *const out = static_cast<Ints*>(matmul.sums), sums[F::kRows][2];
  const size_t stride = matmul.sums_stride;
  if constexpr (std::is_same_v<F, Int16>) {
    for (int first = 0; first < rows; first += kMatrixRows) {
      const int count = std::min(rows - first, kMatrixRows);
      add_spans<F>(2 * count, inputs + tile_offset<F>(first, 0), matmul);
      store_sums(2 * count, sums[0]);
      for (int row = 0; row < count; ++row) {
        UNROLL for (int half = 0; half < 2; ++half)
          out[(first + row) * stride + half] = sums[2 * row][half] + sums[2 * row + 1][half] * 256;
      }
    }
  } else {
    add_spans<F>(rows, inputs, matmul);
    if (rows % kMatrixRows == 0) return store_sums(rows, out, stride);
    store_sums(rows, sums[0]);
    for (int row = 0; row < rows; ++row) std::memcpy(out + row * stride, sums[row], sizeof sums[row]);
  }
}

template <int Columns, class Reader>
INLINE void add_expanded(int rows, Reader& reader, const int8_t* inputs, int first, int end) {
  shape_tiles<Columns>();
  zero_sums();
  for (int column = first; column < end; column += Columns) {
    Words weights[Columns / 4][2];
    UNROLL for (int step = 0; step < Columns / 4; ++step) {
      if (step % (kBlock / 4) == 0) reader.begin_block();
      weights[step][0] = reader.next(0, step % 2);
      weights[step][1] = reader.next(1, step % 2);
    }
    add_products<Unsigned>(rows, inputs + tile_offset<Unsigned>(0, column), kMatrixBytes, weights);
  }
}

template <class Reader>
void multiply_group_matrices(int rows, const Weight& weight, const char* panel, const int8_t* inputs,
                             const GroupScale* groups, Floats (*out)[2]) {
  std::memset(out, 0, rows * sizeof *out);
  Reader reader = {};
  reader.at = panel;
  for (int first = 0; first < weight.padded_width; first += weight.group, groups += Unsigned::kRows) {
    const Reader header = reader;
    reader.begin_group();
    if (weight.group % kMatrixBytes)
      add_expanded<kBlock>(rows, reader, inputs, first, first + weight.group);
    else
      add_expanded<kMatrixBytes>(rows, reader, inputs, first, first + weight.group);
    Ints sums[Unsigned::kRows][2];
    store_sums(rows, sums[0]);
    UNROLL for (int half = 0; half < 2; ++half) {
      const ScalesAndZeros stored = header.scales_and_zeros(half);
      for (int row = 0; row < rows; ++row)
        add_group(out[row][half], Unsigned::total(sums[row][half], Ints{}), stored, groups[row]);
    }
  }
}

template <class F>
double burn_matrices(int rounds) {
  shape_tiles<kMatrixBytes>();
  for (int round = 0; round < rounds; ++round) {
    ADD_PRODUCT(F, 0, 4, 6)
    ADD_PRODUCT(F, 1, 4, 7)
    ADD_PRODUCT(F, 2, 5, 6)
    ADD_PRODUCT(F, 3, 5, 7)
  }
  return 2.0 * rounds * F::kRows * kPanel * kBlockColumns<F>;
}

// The check at load: small whole numbers, whose products are exact in every format. The first rows of int8
// also go through VNNI.
template <class F>
bool product_is_true(int rows) {
  constexpr int kWidth = 2 * kMatrixBytes;
  alignas(64) typename F::Value inputs[F::kRows * kWidth];
  alignas(64) char weights[kWidth / F::kPerWord * kStepBytes];
  Floats expected[F::kRows][2] = {};
  Ints weight_sums[2] = {};
  constexpr bool kUnsigned = std::is_same_v<F, Unsigned>;  // its weights are, and its inputs have a sign
  const auto input = [](int row, int column) {
    return (row * 31 + column * column) % 23 * 5 - (kUnsigned ? 55 : 0);
  };
  for (int column = 0; column < kWidth; ++column) {
    for (int channel = 0; channel < kPanel; ++channel) {
      const int weight = (channel * 37 + column * 11) % 101 + (kUnsigned ? 80 : -50);
      const float as_float = weight;
      char* word = weights + column / F::kPerWord * kStepBytes + 4 * channel;
      if constexpr (F::kPerWord == 2)
        store<uint16_t>(word + column % 2 * 2, load<uint32_t>(&as_float) >> 16);
      else
        word[column % 4] = weight;
      weight_sums[channel / kLanes][channel % kLanes] += weight;
      for (int row = 0; row < F::kRows; ++row)
        expected[row][channel / kLanes][channel % kLanes] += input(row, column) * weight;
    }
  }
  for (int row = 0; row < F::kRows; ++row) {
    alignas(64) float values[kWidth];
    for (int column = 0; column < kWidth; ++column) values[column] = input(row, column);
    for (int column = 0; column < kWidth; column += kLanes)
      F::put(inputs + tile_offset<F>(row, column), load<Floats>(values + column));
  }
  typename F::Sum sums[F::kRows][2];
  const Span span = {weights, weights};
  multiply_rows<F>(rows, inputs, {&span, 1, kWidth / kBlock, 0, sums, 2});
  Floats errors = {};
  for (int i = 0; i < 2 * rows; ++i)
    errors += magnitude(F::total(sums[i / 2][i % 2], weight_sums[i % 2]) - expected[i / 2][i % 2]);
  return sum_lanes(errors) == 0;
}

bool products_are_true() {
  return product_is_true<Int8>(kRegisterRows<Int8>) && product_is_true<Int8>(Int8::kRows) &&
         product_is_true<Unsigned>(Unsigned::kRows) && product_is_true<Int16>(Int16::kRows) &&
         product_is_true<BFloat16>(BFloat16::kRows - 1);
}

const char* obstacle() {
  static const char* const found = !may_use_tiles()       ? "the system does not let this process use it"
                                   : !products_are_true() ? "its products differ from VNNI's"
                                                          : nullptr;
  return found;
}
