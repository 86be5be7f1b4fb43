// The gated delta net, from its convolution to its gated norm, for one head.
//
// Prefill goes token by token as decode does, so no cut into chunks changes a bit. The state is a scale times
// a matrix, which makes decay a product of scalars. That leaves three multiplies for each element, as few as
// the chunked form has.

constexpr int kStripVectors = 4, kStrip = kStripVectors * kLanes;  // columns of the matrix
constexpr float kLeastScale = 0x1p-40f, kLeastLogDecay = -40;

struct DeltaScalars {
  float rescale;  // of the matrix, before this token's update is added
  float scale;    // of the matrix afterwards
  float decayed;  // its scale as this token reads it
  float strength, query_dot_key;
};

// A token's place in the scratch memory. It begins with its update, which adds outer(key, delta).
struct DeltaToken {
  DeltaScalars& scalars;
  float *key, *delta, *query, *output;

  INLINE DeltaToken(float* at, const StateLayout& layout)
      : scalars(*reinterpret_cast<DeltaScalars*>(at)),
        key(at + StateLayout::kLine),
        delta(key + layout.keys),
        query(delta + layout.values),
        output(query + layout.keys) {}
};

INLINE float dot_floats(const float* a, const float* b, int count) {
  Floats sum = {};
  for (int i = 0; i < count; i += kLanes) sum = multiply_add(load<Floats>(a + i), load<Floats>(b + i), sum);
  return sum_lanes(sum);
}

INLINE void copy_floats(const float* from, int count, float* to) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load<Floats>(from + i));
  if (i < count) std::copy(from + i, from + count, to + i);
}

// Gives a token its query, key, scalars, and its value in the place of its delta.
INLINE void convolve(const DeltaNet& net, int head, int row, int position, float* inputs, float scale,
                     const DeltaToken& token) {
  const StateLayout& layout = net.layout;
  const int width = layout.input(), taps = layout.taps;
  const int starts[] = {0, layout.keys, 2 * layout.keys, width};
  float* const parts[] = {token.query, token.key, token.delta};
  const auto columns = net.columns(head);
  const float* filters = net.head_filters.data() + head * taps * width;
  const int ring = layout.inputs(), newest = position % ring;
  for (int part = 0; part < 3; ++part) {
    copy_floats(net.qkvz.row(row) + columns[part], part < 2 ? net.key_dim : net.value_dim,
                inputs + newest * width + starts[part]);
    for (int i = starts[part]; i < starts[part + 1]; i += kLanes) {
      Floats sum = {};
      for (int tap = taps - 1, at = newest; tap >= 0; --tap, at = (at ? at : ring) - 1)
        sum =
            multiply_add(load<Floats>(inputs + at * width + i), load<Floats>(filters + tap * width + i), sum);
      store(parts[part] + i - starts[part], silu<true>(sum));
    }
  }
  for (int part = 0; part < 2; ++part) {
    const float squares = dot_floats(parts[part], parts[part], layout.keys) + 1e-6f;
    const float factor = std::isfinite(squares) ? 1 / std::sqrt(squares * (part ? 1 : net.key_dim)) : NAN;
    for (int i = 0; i < layout.keys; i += kLanes)
      store(parts[part] + i, load<Floats>(parts[part] + i) * factor);
  }
  const float* gates = net.gates.row(row);
  const float step = gates[net.heads + head];
  const float log_decay = -net.rates[head] * (step > 20 ? step : std::log1p(std::exp(step)));
  // Less would change no bit that counts, and make slow denormal numbers.
  const float decayed = log_decay < kLeastLogDecay ? 0 : scale * std::exp(log_decay);
  const bool rescales = decayed < kLeastScale;
  token.scalars = {rescales ? decayed : 1, rescales ? 1 : decayed, decayed, 1 / (1 + std::exp(-gates[head])),
                   dot_floats(token.query, token.key, layout.keys)};
}

// One visit to a strip adds the last token's update, and multiplies by this token's key and query.
template <bool Rescales>
INLINE void visit_strip(const float* from, float* to, int rows, int column, const DeltaToken& last,
                        const DeltaToken& token, bool is_new) {
  Floats deltas[kStripVectors], by_key[kStripVectors] = {}, by_query[kStripVectors] = {};
  UNROLL for (int i = 0; i < kStripVectors; ++i) deltas[i] = load<Floats>(last.delta + column + i * kLanes);
  const float rescale = last.scalars.rescale, *last_keys = last.key, *keys = token.key,
              *queries = token.query;
  for (int row = 0; row < rows; ++row, from += kStrip, to += kStrip) {
    const Floats last_key = splat(last_keys[row]), key = splat(keys[row]), query = splat(queries[row]);
    UNROLL for (int i = 0; i < kStripVectors; ++i) {
      const Floats before = load<Floats>(from + i * kLanes);
      const Floats values = multiply_add(last_key, deltas[i], Rescales ? before * rescale : before);
      store(to + i * kLanes, values);
      by_key[i] = multiply_add(key, values, by_key[i]);
      by_query[i] = multiply_add(query, values, by_query[i]);
    }
  }
  if (!is_new) return;
  const DeltaScalars own = token.scalars;
  UNROLL for (int i = 0; i < kStripVectors; ++i) {
    const int at = column + i * kLanes;
    const Floats delta = (load<Floats>(token.delta + at) - by_key[i] * own.decayed) * own.strength;
    store(token.output + at, by_query[i] * own.decayed + delta * own.query_dot_key);
    store(token.delta + at, delta * (1 / own.scale));
  }
}

INLINE void gate_output(const DeltaNet& net, int head, int row, float* values) {
  const int count = net.value_dim;
  const float factor = inverse_rms(values, count, net.norm.epsilon);
  const float *gain = net.norm.gain.data() + head * count, *gates = net.qkvz.row(row) + net.columns(head)[3];
  for (int i = 0; i < count; i += kLanes)
    store(values + i,
          load<Floats>(values + i) * factor * load<Floats>(gain + i) * silu<true>(load<Floats>(gates + i)));
  copy_floats(values, count, net.output.row(row) + head * count);
}

// A head's share of each row is too short for the processor to see a stream in it.
INLINE void prefetch_head(const DeltaNet& net, int head, int row) {
  const auto columns = net.columns(head);
  for (int part = 0; part < 4; ++part)
    for (int i = 0; i < (part < 2 ? net.key_dim : net.value_dim); i += StateLayout::kLine)
      prefetch_to_l2(net.qkvz.row(row) + columns[part] + i);
  for (int i = 0; i < net.value_dim; i += StateLayout::kLine)
    prefetch_to_l2(net.output.row(row) + head * net.value_dim + i);
}

void delta_net(const DeltaNet& net, int head, const StatePiece& piece, float* state, float* scratch) {
  constexpr int kTokens = StateLayout::kTokens;
  const StateLayout& layout = net.layout;
  float *inputs = state + layout.matrix(), *updates = inputs + layout.inputs() * layout.input();
  const auto kept = [&](int position) { return updates + (position + 1) % layout.updates * layout.update(); };
  const auto place = [&](int index) { return scratch + layout.matrix() + (index + 1) * layout.token(); };
  const int row_of_zero = piece.first_row - piece.start;
  if (piece.start == 0) {  // the update before the first token adds nothing
    std::fill_n(state, layout.size(), 0.f);
    DeltaToken(kept(-1), layout).scalars = {1, 1};
  }
  copy_floats(kept(piece.folded), layout.update(), place(-1));
  for (int first = piece.folded + 1; first < piece.end; first += kTokens) {
    const int count = std::min(kTokens, piece.end - first);
    for (int i = 0; i < count; ++i) {
      if (first + i < piece.start)
        copy_floats(kept(first + i), layout.update(), place(i));
      else
        convolve(net, head, row_of_zero + first + i, first + i, inputs,
                 DeltaToken(place(i - 1), layout).scalars.scale, {place(i), layout});
    }
    for (int column = 0; column < layout.values; column += kStrip) {
      // Tokens that may be taken back work on a copy.
      const auto strip = [&](int folded) {
        return (folded <= piece.folded_after ? state : scratch) + column * layout.key_dim;
      };
      for (int i = 0, position = first; i < count; ++i, ++position) {
        const DeltaToken last(place(i - 1), layout), token(place(i), layout);
        const bool is_new = position >= piece.start;
        if (column == 0 && is_new && position + kTokens < piece.end)
          prefetch_head(net, head, row_of_zero + position + kTokens);
        if (last.scalars.rescale == 1)
          visit_strip<false>(strip(position - 1), strip(position), layout.key_dim, column, last, token,
                             is_new);
        else
          visit_strip<true>(strip(position - 1), strip(position), layout.key_dim, column, last, token,
                            is_new);
      }
    }
    for (int i = std::max(piece.start - first, 0); i < count; ++i) {
      gate_output(net, head, row_of_zero + first + i, DeltaToken(place(i), layout).output);
      if (first + i >= piece.folded_after) copy_floats(place(i), layout.update(), kept(first + i));
    }
    copy_floats(place(count - 1), layout.update(), place(-1));
  }
}

// `gates` has a value for each column, or one for all.
void sigmoid_gate(float* values, int count, const float* gates, bool each_column) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats gate = each_column ? load<Floats>(gates + i) : splat(gates[0]);
    store(values + i, load<Floats>(values + i) / (1 + power_of_two<true>(gate * -kLog2E)));
  }
}
