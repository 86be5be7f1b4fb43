// The formats of weights. The rest of the C++ knows a format only by its row here.

// A scale for each channel, on the register tile.
template <class F, int Bits = 8>
constexpr WeightFormat plain(std::string_view name) {
  constexpr int kBytes = 4 / F::kPerWord, kInputBits = kWideInputs<F, Bits> ? 16 : Bits;
  constexpr int kStrand = kShortSums<F> && Bits == 8 ? kBlock / 2 : 0;
  return {name,        kPanel,
          F::kRows,    kBytes,
          false,       8 * kBytes,
          0,           kBytes == 1 ? kInputBits : 0,
          kStrand,     pack_plain<F, Bits>,
          unpack<F>,   prepare_plain<F, Bits>,
          copy_row<F>, multiply<F>,
          burn<F>};
}

template <class F>
constexpr WeightFormat grouped(std::string_view name, int bits, int group_bytes,
                               decltype(WeightFormat::pack) pack) {
  constexpr bool kRounds = !std::is_same_v<typename F::Arithmetic, Unrounded>;
  return {name,
          kPanel,
          F::kRows,
          kRounds ? 1 : 4,
          true,
          bits,
          group_bytes,
          kRounds ? 8 : 0,
          kRotatedInputGroup<typename F::Arithmetic>,
          pack,
          nullptr,
          prepare_groups<F>,
          copy_row<F>,
          multiply<F>,
          nullptr};
}

constexpr WeightFormat kFormats[] = {
    plain<Float32>("float32"),
    plain<BFloat16>("bfloat16"),
    plain<InLinearLayers<Int8>::Type>("int8"),
    plain<InLinearLayers<Int8>::Type, 7>("int7"),  // a byte each too
    grouped<Int4>("int4", 4, 4, pack_int4),
    grouped<Sparse>("sparse_int8", 8, 0, pack_sparse),  // until it is squeezed
    grouped<TwoOfFour>("two_of_four", 5, 0, pack_pairs),
    grouped<Mxfp4>("mxfp4", 4, 1, nullptr),
    grouped<Mxfp4Floats>("mxfp4_floats", 4, 1, nullptr),  // its activations are not rounded
};
