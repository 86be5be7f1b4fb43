// Drawing a token from one row of logits, without sorting them. kernels/sampler.py defines the result.

constexpr int kSumBlock = 1024;       // weights that are summed in float32; the blocks' sums are doubles
constexpr int kMostUndecided = 2048;  // once so few weights lie near a threshold, only those are read again

struct Tally {
  double count = 0, mass = 0;
};

// Of the weights from `least` up. `count` is whole panels, here and below.
INLINE Tally tally(const float* weights, int count, float least) {
  Tally total;
  for (int first = 0; first < count; first += kSumBlock) {
    Floats counts[2] = {}, masses[2] = {};
    for (int i = first; i < std::min(first + kSumBlock, count); i += kPanel) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const Floats x = load<Floats>(weights + i + half * kLanes);
        counts[half] = x >= least ? counts[half] + 1 : counts[half];
        masses[half] = x >= least ? masses[half] + x : masses[half];
      }
    }
    total.count += sum_lanes(counts[0] + counts[1]);
    total.mass += sum_lanes(masses[0] + masses[1]);
  }
  return total;
}

// The highest threshold, from `least` up, that keeps `needed` of the weights' count or mass. Positive floats
// are ordered as their bits are, so those are bisected.
float threshold(const float* weights, int count, float least, double Tally::*measure, double needed) {
  constexpr float kAboveAll = 2;
  uint32_t low = load<uint32_t>(&least), high = load<uint32_t>(&kAboveAll);
  alignas(64) float undecided[kMostUndecided + kPanel];
  Tally from_low = {static_cast<double>(count)}, from_high, decided;
  while (high - low > 1) {
    if (weights != undecided && from_low.count - from_high.count <= kMostUndecided) {
      const Floats middle = splat(load<float>(&high));
      int kept = 0;
      for (int i = 0; i < count; i += kLanes) {
        Floats x = load<Floats>(weights + i);
        x = x < middle ? x : splat(-1);
        if (!any_at_least(x, load<float>(&low))) continue;
        for (int lane = 0; lane < kLanes; ++lane) {
          undecided[kept] = x[lane];
          kept += x[lane] >= load<float>(&low);
        }
      }
      weights = undecided, count = round_up(kept, kPanel), decided = from_high;
      std::fill(undecided + kept, undecided + count, 0.f);
    }
    const uint32_t middle = low + (high - low) / 2;
    const Tally found = tally(weights, count, load<float>(&middle));
    if (found.*measure + decided.*measure >= needed)
      low = middle, from_low = found;
    else
      high = middle, from_high = found;
  }
  return load<float>(&low);
}

// The token at which the kept weights, in token order, add up to more than `uniform` of their sum.
INLINE int look_up_draw(const float* weights, int count, float least, double uniform) {
  std::vector<double> ends;
  double sum = 0;
  for (int first = 0; first < count; first += kSumBlock)
    ends.push_back(sum += tally(weights + first, std::min(kSumBlock, count - first), least).mass);
  const double target = std::min(uniform * sum, std::nextafter(sum, 0));
  const int block = std::upper_bound(ends.begin(), ends.end(), target) - ends.begin();
  sum = block ? ends[block - 1] : 0;
  int token = -1;
  for (int i = block * kSumBlock; i < std::min((block + 1) * kSumBlock, count) && sum <= target; ++i)
    if (weights[i] >= least) token = i, sum += weights[i];
  return token;
}

// Overwrites the logits, which have room for whole panels. -1 if one is a NaN, or the best is not finite.
int draw_token(float* logits, int tokens, const SamplingParams& draw) {
  const int count = round_up(tokens, kPanel);
  std::fill(logits + tokens, logits + count, kMinusInfinity);
  Floats largest = splat(kMinusInfinity), broken = {};
  for (int i = 0; i < count; i += kLanes) {
    prefetch_to_l2(logits + i + kStreamAhead / sizeof(float));
    const Floats x = load<Floats>(logits + i);
    largest = maximum(largest, x);
    broken = x != x ? x : broken;
  }
  const float best = max_lanes(largest);
  if (!std::isfinite(best + sum_lanes(broken))) return -1;
  if (!draw.temperature) return std::find(logits, logits + tokens, best) - logits;

  const float factor = kLog2E / draw.temperature;
  for (int i = 0; i < count; i += kLanes)
    store(logits + i, power_of_two<true>((load<Floats>(logits + i) - best) * factor));
  float least = std::numeric_limits<float>::min();
  if (draw.top_k && draw.top_k < tokens) least = threshold(logits, count, least, &Tally::count, draw.top_k);
  if (draw.top_p < 1) {
    const double mass = tally(logits, count, least).mass;
    const float surely_dropped = (1 - draw.top_p) * mass / count;  // all below it weigh too little together
    least = threshold(logits, count, std::max(least, std::min(surely_dropped, 0.5f)), &Tally::mass,
                      std::max(draw.top_p * mass, 0.5));
  }
  return look_up_draw(logits, count, least, draw.uniform);
}
