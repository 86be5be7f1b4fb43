// Drawing a token from one row of logits and scoring it, without sorting them. kernels/sampler.py defines a
// draw.

constexpr int kSumBlock = 512;        // weights that are summed in float32; the blocks' sums are doubles
constexpr int kMostUndecided = 2048;  // once so few weights lie near a threshold, only those are read again

struct Tally {
  double count = 0, mass = 0;
};

// Whole panels of weights. Few are large, so most blocks can be passed over by their peak, the largest in
// them.
struct TokenWeights {
  const float* values;
  int count;
  const float* peaks;  // may be null
  bool reach(int first, float least) const { return !peaks || peaks[first / kSumBlock] >= least; }
  int block_end(int first) const { return std::min(first + kSumBlock, count); }
};

// Of the weights from `least` up.
INLINE Tally tally(const TokenWeights& weights, float least) {
  Tally total;
  for (int first = 0; first < weights.count; first += kSumBlock) {
    if (!weights.reach(first, least)) continue;
    Floats counts[2] = {}, masses[2] = {};
    for (int i = first; i < weights.block_end(first); i += kPanel) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const Floats x = load<Floats>(weights.values + i + half * kLanes);
        counts[half] = x >= least ? counts[half] + 1 : counts[half];
        masses[half] = x >= least ? masses[half] + x : masses[half];
      }
    }
    total.count += sum_lanes(counts[0] + counts[1]);
    total.mass += sum_lanes(masses[0] + masses[1]);
  }
  return total;
}

// Stores the lanes that reach `bound` side by side, and counts them. AVX-512 has an instruction for it.
template <class Vector>
INLINE int store_at_least(float* to, Vector values, float bound) {
  int kept = 0;
  if (!any_at_least(values, bound)) return 0;
  for (int lane = 0; lane < kLanes; ++lane) to[kept] = values[lane], kept += values[lane] >= bound;
  return kept;
}

// Copies the weights in [low, high) to `to`, which may be where they are.
INLINE TokenWeights gather(const TokenWeights& weights, float low, float high, float* to) {
  int kept = 0;
  for (int first = 0; first < weights.count; first += kSumBlock) {
    if (!weights.reach(first, low)) continue;
    for (int i = first; i < weights.block_end(first); i += kLanes) {
      const Floats x = load<Floats>(weights.values + i);
      kept += store_at_least(to + kept, x < high ? x : splat(-1), low);
    }
  }
  store(to + kept, std::array<Floats, 2>{});
  return {to, round_up(kept, kPanel)};
}

// A threshold, from `least` up, that keeps the fewest weights that have `needed` of the count or mass.
// Positive floats are ordered as their bits are, so those are bisected, until only one weight lies between
// the bounds.
float threshold(TokenWeights weights, float least, double Tally::*measure, double needed) {
  constexpr float kAboveAll = 2;
  uint32_t low = load<uint32_t>(&least), high = load<uint32_t>(&kAboveAll);
  alignas(64) float undecided[kMostUndecided + kPanel];
  Tally from_low = {static_cast<double>(weights.count)}, from_high;
  while (high - low > 1 && from_low.count - from_high.count > 1) {
    const double left = from_low.count - from_high.count;
    if (left <= std::min(kMostUndecided, weights.count / 8) && weights.count > kPanel) {
      weights = gather(weights, load<float>(&low), load<float>(&high), undecided);
      needed -= from_high.*measure, from_low = {left}, from_high = {};
    }
    const uint32_t middle = low + (high - low) / 2;
    const Tally found = tally(weights, load<float>(&middle));
    if (found.*measure >= needed)
      low = middle, from_low = found;
    else
      high = middle, from_high = found;
  }
  return load<float>(&low);
}

// The token at which the kept weights, in token order, add up to more than `uniform` of their sum.
INLINE int look_up_draw(const TokenWeights& weights, float least, double uniform) {
  std::vector<double> ends(divide_up(weights.count, kSumBlock));
  double sum = 0;
  for (int first = 0, block = 0; first < weights.count; first += kSumBlock, ++block) {
    const TokenWeights part = {weights.values + first, weights.block_end(first) - first,
                               weights.peaks + block};
    ends[block] = sum += tally(part, least).mass;
  }
  const double target = std::min(uniform * sum, std::nextafter(sum, 0));
  const int block = std::upper_bound(ends.begin(), ends.end(), target) - ends.begin();
  sum = block ? ends[block - 1] : 0;
  int token = -1;
  for (int i = block * kSumBlock; i < weights.block_end(block * kSumBlock) && sum <= target; ++i)
    if (weights.values[i] >= least) token = i, sum += weights.values[i];
  return token;
}

// Gives the best logit and each block's, or else a NaN. The logits have room for whole panels.
INLINE float find_peaks(float* logits, int tokens, std::vector<float>& peaks) {
  const int count = round_up(tokens, kPanel);
  std::fill(logits + tokens, logits + count, kMinusInfinity);
  peaks.resize(divide_up(count, kSumBlock));
  Floats broken = {};
  for (int first = 0; first < count; first += kSumBlock) {
    Floats largest[2] = {splat(kMinusInfinity), splat(kMinusInfinity)};
    for (int i = first, end = std::min(first + kSumBlock, count); i < end; i += kPanel) {
      UNROLL for (int half = 0; half < 2; ++half) {
        prefetch_to_l2(logits + i + half * kLanes + kStreamAhead / sizeof(float));
        const Floats x = load<Floats>(logits + i + half * kLanes);
        largest[half] = maximum(largest[half], x);
        broken = x != x ? x : broken;
      }
    }
    peaks[first / kSumBlock] = max_lanes(maximum(largest[0], largest[1]));
  }
  return *std::max_element(peaks.begin(), peaks.end()) + sum_lanes(broken);
}

// A bound that the k best values all reach, since the k-th peak is no more than the k-th value.
INLINE float kth_peak(std::vector<float> peaks, int k) {
  if (k < 1 || static_cast<size_t>(k) > peaks.size()) return kMinusInfinity;
  std::nth_element(peaks.begin(), peaks.end() - k, peaks.end());
  return peaks.end()[-k];
}

// Turns each logit, plus `shift`, into cap * tanh(logit / cap). One that is not finite becomes a NaN.
void soft_cap(float* logits, int tokens, float shift, float cap) {
  for (int i = 0; i < tokens; i += kLanes) {
    const Floats x = load<Floats>(logits + i) + shift;
    store(logits + i, cap - 2 * cap / (power_of_two<true>(x * (2 * kLog2E / cap)) + 1) + x * 0);
  }
}

// The logarithm of softmax's denominator. `best` gets the `ranked` highest logits, best first.
double log_sum(float* logits, int tokens, Candidate* best, int ranked) {
  std::vector<float> peaks;
  const float highest = find_peaks(logits, tokens, peaks), least = kth_peak(peaks, ranked);
  if (!std::isfinite(highest)) return NAN;
  double mass = 0;
  for (int first = 0; first < tokens; first += kSumBlock) {
    const int end = std::min(first + kSumBlock, tokens);
    Floats sum = {};
    for (int i = first; i < end; i += kLanes)
      sum += power_of_two<true>((load<Floats>(logits + i) - highest) * kLog2E);
    mass += sum_lanes(sum);
    for (int i = first; ranked && peaks[first / kSumBlock] >= least && i < end; i += kLanes) {
      if (!any_at_least(load<Floats>(logits + i), std::max(least, best[ranked - 1].logit))) continue;
      for (int token = i; token < i + kLanes; ++token) {
        Candidate candidate = {logits[token], token};
        if (candidate.logit < least) continue;
        for (int at = 0; at < ranked; ++at)
          if (candidate.beats(best[at])) std::swap(candidate, best[at]);
      }
    }
  }
  return highest + std::log(mass);
}

// Overwrites the logits. -1 if one is a NaN, or the best is not finite.
int draw_token(float* logits, int tokens, const SamplingParams& draw) {
  std::vector<float> peaks;
  const float best = find_peaks(logits, tokens, peaks);
  if (!std::isfinite(best)) return -1;
  if (!draw.temperature) {
    const auto block = std::find(peaks.begin(), peaks.end(), best) - peaks.begin();
    return std::find(logits + block * kSumBlock, logits + tokens, best) - logits;
  }

  const int count = round_up(tokens, kPanel);
  const float factor = kLog2E / draw.temperature, lowest = kth_peak(peaks, draw.top_k);
  const TokenWeights weights = {logits, count, peaks.data()};
  double mass = 0;
  for (int first = 0; first < count; first += kSumBlock) {
    Floats sum = {}, peak = {};
    // A block that top-k rules out keeps its logits. Its peak of 0 hides them.
    const int end = peaks[first / kSumBlock] < lowest ? first : weights.block_end(first);
    for (int i = first; i < end; i += kLanes) {
      prefetch_to_l2(logits + count + i);  // the next row
      const Floats x = power_of_two<true>((load<Floats>(logits + i) - best) * factor);
      store(logits + i, x);
      sum += x, peak = maximum(peak, x);
    }
    mass += sum_lanes(sum);
    peaks[first / kSumBlock] = max_lanes(peak);
  }
  float least = std::numeric_limits<float>::min();
  if (draw.top_k && draw.top_k < tokens) {
    least = threshold(weights, std::max(least, kth_peak(peaks, draw.top_k)), &Tally::count, draw.top_k);
    mass = tally(weights, least).mass;
  }
  if (draw.top_p < 1) {
    const float surely_dropped = (1 - draw.top_p) * mass / count;  // all below it weigh too little together
    least = threshold(weights, std::max(least, std::min(surely_dropped, 0.5f)), &Tally::mass,
                      std::max(draw.top_p * mass, 0.5));
  }
  return look_up_draw(weights, std::max(least, draw.min_p), draw.uniform);
}
