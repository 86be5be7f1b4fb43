// Linear layers: packing weights, preparing inputs, and the matmul with what follows it fused in.

// Flips int8 weights to and from the unsigned form of short sums.
template <class F>
constexpr uint32_t kWeightOffset = kShortSums<F> ? 0x80808080 : 0;

template <class F, int Bits>
void pack_plain(const Weight& weight, int channel, float* scratch, const ScaleAndZero*) {
  const Narrowed narrowed = narrow<F::kPerWord, F, Bits>(scratch, weight.padded_width);
  weight.scales[channel] = narrowed.scale;
  weight.sums[channel] = narrowed.sum;
  char* to = first_word(weight, channel);
  for (int word = 0, end = weight.padded_width / F::kPerWord; word < end; ++word)
    store(to + word * kStepBytes, load<uint32_t>(scratch + word) ^ kWeightOffset<F>);
}

// Does nothing if there are no `operands`.
template <class Operation>
INLINE void apply_to_columns(float* row, Operation operation, const std::vector<float>& operands) {
  std::transform(row, row + operands.size(), operands.begin(), row, operation);
}

// Pads the row too. False if halves are not numbers.
bool read_row(const Weight& weight, const Piece& piece, int row, float* to) {
  const size_t width = weight.width;
  std::fill(to + width, to + weight.padded_width, 0.f);
  if (piece.floats) {
    std::copy_n(piece.floats + row * width, width, to);
    return true;
  }
  const char* from = piece.halves + 2 * row * width;
  uint32_t largest = 0;
  // The processor's own prefetching stops at the end of each page.
  constexpr size_t kRun = 256, kAhead = 4096;
  for (size_t first = 0; first < width; first += kRun) {
    UNROLL for (size_t i = 0; i < kRun; i += 32) prefetch_to_l2(from + 2 * (first + i) + kAhead);
    for (size_t i = first, end = std::min(first + kRun, width); i < end; ++i) {
      const uint32_t bits = uint32_t{load<uint16_t>(from + 2 * i)} << 16;
      largest = std::max(largest, bits << 1);
      store(to + i, bits);
    }
  }
  apply_to_columns(to, std::minus(), piece.centre);
  apply_to_columns(to, std::multiplies(), piece.columns);
  if (!piece.factors.empty()) {
    const float factor = piece.factors[row];
    for (size_t i = 0; i < width; ++i) to[i] *= factor;
  }
  return largest < 0xff000000;
}

bool pack(const Weight& weight, int channel, const Piece& piece, int row, const ScaleAndZero* stored,
          float* scratch) {
  if (!read_row(weight, piece, row, scratch)) return false;
  if (weight.exact) {
    // A checkpoint's bfloat16 values are exact only with their centre.
    apply_to_columns(scratch, std::plus(), weight.centre);
    narrow<2>(scratch, weight.padded_width);
    std::memcpy(weight.exact.get() + size_t{2} * weight.width * channel, scratch, 2 * weight.width);
    read_row(weight, piece, row, scratch);
  }
  apply_to_columns(scratch, std::multiplies(), weight.input_scales);
  weight.format->pack(weight, channel, scratch, stored);
  return true;
}

// One channel as float32 again: an embedding is a row of a packed matrix, which lm_head may share.
template <class F>
void unpack(const Weight& weight, int channel, float* values) {
  const char* from = first_word(weight, channel);
  for (size_t word = 0; word < weight.panel_bytes / kStepBytes; ++word, from += kStepBytes) {
    if constexpr (F::kPerWord == 1) {
      values[word] = load<float>(from);
    } else if constexpr (F::kPerWord == 2) {
      store(values + 2 * word, load<uint32_t>(from) << 16);
      store(values + 2 * word + 1, load<uint32_t>(from) & 0xffff0000);
    } else {
      const uint32_t bytes = load<uint32_t>(from) ^ kWeightOffset<F>;
      UNROLL for (int i = 0; i < 4; ++i) values[4 * word + i] = static_cast<int8_t>(bytes >> 8 * i);
    }
  }
  if (F::kPerWord != 4) return;
  rotate(values, nullptr, weight.padded_width, values);
  for (int i = 0; i < weight.width; ++i) values[i] *= weight.scales[channel] / kRotationGain;
  std::fill(values + weight.width, values + weight.padded_width, 0.f);
}

// As `rotate`, span by span, with the next row and this one's place in its tile prefetched in between. Zen 5
// drops most of a longer burst. Two rows share each line of a tile.
template <class F>
INLINE float rotate_and_prefetch(const Rows& rows, int row, const float* gain, const typename F::Value* to,
                                 float* rotated) {
  const float *values = rows.row(row), *next = values + rows.stride;
  float largest = 0;
  for (int first = 0, width = round_up(rows.width, kRotation); first < width; first += kMostRotation) {
    const int end = std::min(first + kMostRotation, width);
    for (int i = first; i < end; i += kBlock) {
      UNROLL for (int j = 0; j < kBlock; j += 16) __builtin_prefetch(next + i + j);
      if (row % 2 == 0) __builtin_prefetch(to + tile_offset<F>(0, i), 1);
      asm volatile("");  // or GCC deletes the loop
    }
    const float own = rotate(values + first, gain ? gain + first : nullptr, end - first, rotated + first);
    largest = own > largest || std::isnan(own) ? own : largest;
  }
  return largest;
}

// RMSNorm, rotation and quantising in one visit to each row.
template <class F, int Bits>
void prepare_plain(const Weight&, const Rows& rows, const Norm& norm, const Operand& operand, int first_row,
                   int end_row, float* scratch) {
  const int width = round_up(rows.width, kRotation);
  const float* gain = norm.gain.empty() ? nullptr : norm.gain.data();
  bool prefetches_early = false;  // which costs Zen 4 a seventh of this function's speed
  if constexpr (kOwnTile<F>) prefetches_early = has_deep_l1<Int8>();
  for (int row = first_row; row < end_row; ++row) {
    const float* values = rows.row(row);
    const float factor = gain && !norm.only_gain ? inverse_rms(values, rows.width, norm.epsilon) : 1;
    typename F::Value* to = operand_tile<F>(operand, row, width) + tile_offset<F>(row % F::kRows, 0);
    if constexpr (F::kPerWord == 4) {
      const float largest = prefetches_early ? rotate_and_prefetch<F>(rows, row, gain, to, scratch)
                                             : rotate(values, gain, width, scratch);
      const Quantiser quantiser(largest, input_steps<F, Bits>(width));
      operand.scales[row] = factor * quantiser.scale;
      const float* next = values + rows.stride;  // another core may have written it
      if constexpr (kShortSums<F>) {
        F::template put_row<Bits>(to, scratch, width, quantiser.steps, next);
      } else {
        for (int i = 0; i < width; i += kBlock) {
          UNROLL for (int j = 0; !prefetches_early && j < kBlock; j += 16) __builtin_prefetch(next + i + j);
          UNROLL for (int j = 0; j < kBlock; j += kLanes)
              F::put(to + tile_offset<F>(0, i) + j, load<Floats>(scratch + i + j) * quantiser.steps);
        }
      }
    } else {
      for (int i = 0; i < width; i += kLanes) {
        const Floats x = load<Floats>(values + i);
        F::put(to + tile_offset<F>(0, i), gain ? x * factor * load<Floats>(gain + i) : x);
      }
    }
  }
}

// A row that several experts take is prepared once.
template <class F>
void copy_row(const Weight& weight, const Operand& from, int row, const Operand& to, int to_row) {
  const int width = weight.padded_width;
  const auto* source = operand_tile<F>(from, row, width) + tile_offset<F>(row % F::kRows, 0);
  auto* target = operand_tile<F>(to, to_row, width) + tile_offset<F>(to_row % F::kRows, 0);
  for (size_t at = 0; at < tile_offset<F>(0, width); at += kBlockValues<F> * F::kRows)
    std::memcpy(target + at, source + at, kBlockValues<F> * sizeof *source);
  to.scales[to_row] = from.scales[row];
  if constexpr (kGrouped<F>) {
    const GroupScale* groups = tile_groups<F>(weight, from, row) + row % F::kRows;
    GroupScale* to_groups = tile_groups<F>(weight, to, to_row) + to_row % F::kRows;
    for (int at = 0, end = weight.groups() * F::kRows; at < end; at += F::kRows) to_groups[at] = groups[at];
  }
}

void keep_best(const Linear& linear, int row, int first_token, Floats logits, Best& best) {
  for (int lane = 0, token = first_token; lane < kLanes && token < linear.weight->channels; ++lane, ++token) {
    const Candidate candidate = {logits[lane], token};
    if (!candidate.beats(best.last())) continue;
    if (linear.bans[row] && std::count(linear.banned->begin(), linear.banned->end(), token)) continue;
    best.offer(candidate);
  }
}

// From a tile's sums to the output.
template <class F, Epilogue E>
INLINE void finish_tile(const Linear& linear, int channel, int first, int rows,
                        const typename F::Sum (*sums)[2], Best* best) {
  const Weight& weight = *linear.weight;
  constexpr bool kPrecise = F::kPerWord == 1 || std::is_same_v<F, Mxfp4Floats>;
  const Ints weight_sums[2] = {load<Ints>(weight.sums + channel), load<Ints>(weight.sums + channel + kLanes)};
  const Floats scales[2] = {load<Floats>(weight.scales + channel),
                            load<Floats>(weight.scales + channel + kLanes)};
  const Floats bias[2] = {load<Floats>(weight.bias + channel), load<Floats>(weight.bias + channel + kLanes)};
  const float* row_scales = linear.input.scales + first;
  const Rows output = linear.output;
  const Gate gate = linear.gate;
  const int column = E == Epilogue::gate ? channel / 2 : channel;
  size_t place = static_cast<size_t>(first) * output.stride + column;
  for (int at = 0, row = first; at < rows; ++at, ++row, place += output.stride) {
    Floats y[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const Floats total = F::total(sums[at][half], weight_sums[half]);
      y[half] =
          multiply_add(total, F::kPerWord == 4 ? scales[half] * row_scales[at] : scales[half], bias[half]);
    }
    if constexpr (E == Epilogue::gate) {
      store(output.data + place, gated<kPrecise>(y[0], y[1], gate));
    } else if constexpr (E == Epilogue::argmax) {
      UNROLL for (int half = 0; half < 2; ++half) {
        if (output.data) store(output.data + place + half * kLanes, y[half]);
        if (any_at_least(y[half], best[row].last().logit))
          keep_best(linear, row, channel + half * kLanes, y[half], best[row]);
      }
    } else {
      UNROLL for (int half = 0; half < 2; ++half) {
        float* to = output.data + place + half * kLanes;
        store(to, E == Epilogue::add ? y[half] + load<Floats>(to) : y[half]);
      }
    }
  }
}

// A task's last tile may have this many rows, since a tile of one or two would leave most pipes idle.
template <class F>
constexpr int kLastTileRows = F::kRows;

template <class F, Epilogue E>
void multiply_panel(const Linear& linear, int panel, int first_row, int end_row, Best* best) {
  const Weight& weight = *linear.weight;
  const Rows output = linear.output;
  const int channel = panel * kPanel, column = E == Epilogue::gate ? channel / 2 : channel;
  const int steps = weight.panel_bytes / kStepBytes, total_rows = end_row - first_row;
  const char* weights = weight.memory.get() + weight.start(panel);
  typename F::Sum sums[kLastTileRows<F>][2];
  // The epilogue would wait for these, which takes long beside a narrow panel's few rows.
  for (int i = channel; i < channel + kPanel; i += 16) {
    __builtin_prefetch(weight.sums + i);
    __builtin_prefetch(weight.scales + i);
    __builtin_prefetch(weight.bias + i);
  }
  // The tiles share out the prefetching of the next panel by their rows, which keeps memory busy at an even
  // pace. A lone tile is bound by memory, and does best looking only as far ahead as its rows need to hide
  // the latency.
  const bool is_lone = total_rows <= kLastTileRows<F>;
  Span span = {weights, weights + (is_lone ? tile_ahead(total_rows) : weight.panel_bytes)};
  Matmul matmul = {&span, 1, weight.padded_width / kBlock, 0, sums, 2};
  for (int first = first_row, rows; first < end_row;
       first += rows, span.ahead += matmul.ahead_bytes * steps) {
    rows = end_row - first <= kLastTileRows<F> ? end_row - first : F::kRows;
    if (first == first_row || rows != F::kRows) matmul.ahead_bytes = divide_up(kStepBytes * rows, total_rows);
    if (output.data) {
      for (int row = first; row < first + rows; ++row) {
        __builtin_prefetch(output.row(row) + column, 1);
        if (kStepBytes > 64 && E != Epilogue::gate) __builtin_prefetch(output.row(row) + column + kLanes, 1);
      }
    }
    if constexpr (kOwnTile<F>)
      F::multiply(rows, weight, linear.input, first, matmul, first == first_row);
    else if constexpr (kGrouped<F>)
      multiply_groups<F>(rows, weight, weights, linear.input, first, sums);
    else
      multiply_rows<F>(rows, operand_tile<F>(linear.input, first, weight.padded_width), matmul);
    finish_tile<F, E>(linear, channel, first, rows, sums, best);
  }
}

template <class F>
void multiply(const Linear& linear, int panel, int first_row, int end_row, Best* best) {
  switch (linear.epilogue) {
    case Epilogue::store:
      return multiply_panel<F, Epilogue::store>(linear, panel, first_row, end_row, best);
    case Epilogue::add:
      return multiply_panel<F, Epilogue::add>(linear, panel, first_row, end_row, best);
    case Epilogue::gate:
      return multiply_panel<F, Epilogue::gate>(linear, panel, first_row, end_row, best);
    case Epilogue::argmax:
      return multiply_panel<F, Epilogue::argmax>(linear, panel, first_row, end_row, best);
  }
}
