// The gated delta net, from its convolution to its gated norm, for one head.
//
// Prefill goes token by token as decode does, so no cut into chunks changes a bit. The state is a scale times
// a matrix, which makes decay a product of scalars. That leaves three multiplies for each element, as few as
// the chunked form has.

// A strip of the matrix's columns takes at most 16 KiB of L1. Its rows take turns on eight accumulators.
constexpr int kStripVectors = kLanes == 16 ? 2 : 4, kStrip = kStripVectors * kLanes;
constexpr int kStripRows = 4 / kStripVectors;
constexpr float kLeastScale = 0x1p-40f, kLeastLogDecay = -40;

// Queries and keys stay as the convolution gave them, and these factors normalise them.
struct DeltaScalars {
  float rescale;  // of the matrix, before this token's update is added
  float scale;    // of the matrix afterwards
  float strength;
  float by_key, by_query;  // the factors of their products with the matrix
  float query_dot_key, of_delta;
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

INLINE void copy_floats(const float* from, int count, float* to) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load<Floats>(from + i));
  if (i < count) std::copy(from + i, from + count, to + i);
}

// Gives `count` tokens their queries and keys, and their values in the place of their deltas.
INLINE void convolve(const DeltaNet& net, int head, int row, int position, int count, float* inputs,
                     const DeltaToken& first) {
  constexpr int kTaps = StateLayout::kTaps;
  const StateLayout& layout = net.layout;
  const int width = layout.input(), ring = layout.inputs(), step = layout.token(), stride = net.qkvz.stride;
  const int first_kept = std::max(count - ring, 0), kept_at = (position + first_kept) % ring;
  int earlier[kTaps - 1];
  for (int tap = 0; tap < kTaps - 1; ++tap) earlier[tap] = (position + ring + tap + 1 - kTaps) % ring * width;
  float* const parts[] = {first.query, first.key, first.delta};
  const auto columns = net.columns(head);
  for (int part = 0; part < 3; ++part) {
    const int size = part < 2 ? net.key_dim : net.value_dim;
    for (int i = 0; i < (part < 2 ? layout.keys : layout.values); i += kLanes) {
      // What lies beyond the head meets filters of zero.
      const float* from = net.qkvz.row(row) + columns[part] + (i < size ? i : 0);
      const float* own = net.head_filters.data() + head * kTaps * width + part * layout.keys + i;
      float *kept = inputs + part * layout.keys + i, *to = parts[part] + i;
      Floats filters[kTaps], window[kTaps];
      UNROLL for (int tap = 0; tap < kTaps; ++tap) filters[tap] = load<Floats>(own + tap * width);
      UNROLL for (int tap = 1; tap < kTaps; ++tap) window[tap] = load<Floats>(kept + earlier[tap - 1]);
      for (int token = 0; token < count; ++token) {
        Floats sum = {};
        UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          window[tap] = tap + 1 < kTaps ? window[tap + 1] : load<Floats>(from + token * stride);
          sum = multiply_add(window[tap], filters[tap], sum);
        }
        store(to + token * step, silu<true>(sum));
      }
      for (int token = first_kept, at = kept_at; token < count; ++token, at = at + 1 < ring ? at + 1 : 0)
        store(kept + at * width, load<Floats>(from + token * stride));
    }
  }
}

INLINE DeltaScalars delta_scalars(const DeltaNet& net, int head, int row, float scale,
                                  const DeltaToken& token) {
  Floats queries = {}, keys = {}, both = {};
  for (int i = 0; i < net.layout.keys; i += kLanes) {
    const Floats query = load<Floats>(token.query + i), key = load<Floats>(token.key + i);
    queries = multiply_add(query, query, queries);
    keys = multiply_add(key, key, keys);
    both = multiply_add(query, key, both);
  }
  const float query_squares = (sum_lanes(queries) + 1e-6f) * net.key_dim,
              key_squares = sum_lanes(keys) + 1e-6f;
  const float of_query = 1 / std::sqrt(query_squares);
  const float of_key = std::isfinite(query_squares + key_squares) ? 1 / std::sqrt(key_squares) : NAN;
  const float* gates = net.gates.row(row);
  const float step = gates[net.heads + head];
  const float log_decay = -net.rates[head] * (step > 20 ? step : std::log1p(std::exp(step)));
  // Less would change no bit that counts, and make slow denormal numbers.
  const float decayed = log_decay < kLeastLogDecay ? 0 : scale * std::exp(log_decay);
  const bool rescales = decayed < kLeastScale;
  scale = rescales ? 1 : decayed;
  return {rescales ? decayed : 1,
          scale,
          1 / (1 + std::exp(-gates[head])),
          decayed * of_key,
          decayed * of_query,
          sum_lanes(both) * of_query * of_key,
          of_key / scale};
}

// One visit to a strip adds the last token's update, and multiplies by this token's key and query.
template <bool Rescales>
INLINE void visit_strip(const float* from, float* to, int rows, int column, const DeltaToken& last,
                        const DeltaToken& token, bool is_new) {
  Floats deltas[kStripVectors], by_key[kStripRows][kStripVectors] = {},
                                by_query[kStripRows][kStripVectors] = {};
  UNROLL for (int i = 0; i < kStripVectors; ++i) deltas[i] = load<Floats>(last.delta + column + i * kLanes);
  const float rescale = last.scalars.rescale;
  const float *last_keys = last.key, *keys = token.key, *queries = token.query;
  for (int first = 0; first < rows; first += kStripRows) {
    UNROLL for (int turn = 0; turn < kStripRows; ++turn, from += kStrip, to += kStrip) {
      const int row = first + turn;
      const Floats last_key = splat(last_keys[row]), key = splat(keys[row]), query = splat(queries[row]);
      UNROLL for (int i = 0; i < kStripVectors; ++i) {
        const Floats before = load<Floats>(from + i * kLanes);
        const Floats values = multiply_add(last_key, deltas[i], Rescales ? before * rescale : before);
        store(to + i * kLanes, values);
        by_key[turn][i] = multiply_add(key, values, by_key[turn][i]);
        by_query[turn][i] = multiply_add(query, values, by_query[turn][i]);
      }
    }
  }
  if (!is_new) return;
  const DeltaScalars own = token.scalars;
  UNROLL for (int i = 0; i < kStripVectors; ++i) {
    if constexpr (kStripRows > 1)
      by_key[0][i] += by_key[kStripRows - 1][i], by_query[0][i] += by_query[kStripRows - 1][i];
    const int at = column + i * kLanes;
    const Floats delta = (load<Floats>(token.delta + at) - by_key[0][i] * own.by_key) * own.strength;
    store(token.output + at, by_query[0][i] * own.by_query + delta * own.query_dot_key);
    store(token.delta + at, delta * own.of_delta);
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
INLINE void prefetch_strip(const DeltaNet& net, int head, int row, int column,
                           const std::array<int, 4>& columns) {
  for (int i = column; i < column + kStrip; i += StateLayout::kLine) {
    UNROLL for (int first : columns) prefetch_to_l2(net.qkvz.row(row) + first + i);
    prefetch_to_l2(net.output.row(row) + head * net.value_dim + i);
  }
}

void delta_net(const DeltaNet& net, int head, const StatePiece& piece, float* state, float* scratch) {
  constexpr int kTokens = StateLayout::kTokens;
  const StateLayout& layout = net.layout;
  float *inputs = state + layout.matrix(), *updates = inputs + layout.inputs() * layout.input();
  const auto kept = [&](int position) { return updates + (position + 1) % layout.updates * layout.update(); };
  const auto place = [&](int index) { return scratch + layout.matrix() + (index + 1) * layout.token(); };
  const auto columns = net.columns(head);
  if (piece.start == 0) {  // the update before the first token adds nothing
    std::fill_n(state, layout.size(), 0.f);
    DeltaToken(kept(-1), layout).scalars = {1, 1};
  }
  copy_floats(kept(piece.folded), layout.update(), place(-1));
  for (int first = piece.folded + 1; first < piece.end; first += kTokens) {
    const int count = std::min(kTokens, piece.end - first);
    const int old = std::clamp(piece.start - first, 0, count), row = piece.first_row + first - piece.start;
    for (int i = 0; i < old; ++i) copy_floats(kept(first + i), layout.update(), place(i));
    if (old < count) convolve(net, head, row + old, first + old, count - old, inputs, {place(old), layout});
    for (int i = old; i < count; ++i) {
      const DeltaToken last(place(i - 1), layout), token(place(i), layout);
      token.scalars = delta_scalars(net, head, row + i, last.scalars.scale, token);
    }
    for (int column = 0; column < layout.values; column += kStrip) {
      // Tokens that may be taken back work on a copy.
      const auto strip = [&](int folded) {
        return (folded <= piece.folded_after ? state : scratch) + column * layout.keys;
      };
      for (int i = 0, position = first; i < count; ++i, ++position) {
        const DeltaToken last(place(i - 1), layout), token(place(i), layout);
        const bool is_new = i >= old;
        if (is_new && position + kTokens < piece.end)
          prefetch_strip(net, head, row + i + kTokens, column, columns);
        if (last.scalars.rescale == 1)
          visit_strip<false>(strip(position - 1), strip(position), layout.keys, column, last, token, is_new);
        else
          visit_strip<true>(strip(position - 1), strip(position), layout.keys, column, last, token, is_new);
      }
    }
    for (int i = old; i < count; ++i) {
      gate_output(net, head, row + i, DeltaToken(place(i), layout).output);
      if (first + i >= piece.folded_after) copy_floats(place(i), layout.update(), kept(first + i));
    }
    copy_floats(place(count - 1), layout.update(), place(-1));
  }
}
