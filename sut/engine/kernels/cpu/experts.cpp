// Layers with many weights of one shape: a mixture of experts, and a matmul for each head.
#include "program.h"

namespace {

constexpr int kMostExperts = 2048;
constexpr int kTaskSlots = 12;  // for copying and preparing

void require_alike(const Machine& machine, const std::vector<Program::WeightHandle>& weights) {
  const auto shape = [](const Weight& each) {
    return std::tie(each.format, each.channels, each.width, each.group, each.rotated);
  };
  require(!weights.empty(), "a weight is missing");
  for (const auto& weight : weights) {
    require(weight && shape(*weight) == shape(*weights[0]), "these weights must share one size and format");
    machine.require_ready(*weight);
  }
}

// The places of the `wanted` highest scores, best first. The lowest wins a tie. No score may be a NaN.
void highest(const float* scores, int count, int wanted, int* places) {
  for (int place = 0, found = 0; place < count; ++place) {
    if (found == wanted && !(scores[place] > scores[places[found - 1]])) continue;
    int at = found < wanted ? found++ : found - 1;
    for (; at > 0 && scores[place] > scores[places[at - 1]]; --at) places[at] = places[at - 1];
    places[at] = place;
  }
}

// Rules out all experts but those of the groups whose two best scores add up highest.
void keep_best_groups(const Routing& routing, float* scores, int count) {
  const int size = count / routing.groups;
  float sums[kMostExperts];
  int order[kMostExperts];
  for (int group = 0; group < routing.groups; ++group) {
    const float* own = scores + group * size;
    int best[2];
    highest(own, size, 2, best);
    sums[group] = own[best[0]] + own[best[1]];
  }
  highest(sums, routing.groups, routing.groups, order);
  for (int rank = routing.kept_groups; rank < routing.groups; ++rank)
    std::fill_n(scores + order[rank] * size, size, kMinusInfinity);
}

// One row's experts, best first, and their weights.
void route(const Routing& routing, const float* logits, int count, int* experts, float* weights) {
  const int top_k = routing.top_k;
  if (!std::all_of(logits, logits + count, [](float logit) { return std::isfinite(logit); })) {
    std::iota(experts, experts + top_k, 0);
    std::fill_n(weights, top_k, NAN);
    return;
  }
  float total = 0;
  if (routing.sigmoid) {
    const auto sigmoid = [&](int expert) { return 1 / (1 + std::exp(-logits[expert])); };
    float scores[kMostExperts];
    for (int expert = 0; expert < count; ++expert) scores[expert] = sigmoid(expert) + routing.bias[expert];
    if (routing.kept_groups < routing.groups) keep_best_groups(routing, scores, count);
    highest(scores, count, top_k, experts);
    for (int choice = 0; choice < top_k; ++choice) total += weights[choice] = sigmoid(experts[choice]);
    total = routing.normalised ? total + 1e-20f : 1;
  } else {
    highest(logits, count, top_k, experts);
    const auto power = [&](int expert) { return std::exp(logits[expert] - logits[experts[0]]); };
    for (int choice = 0; choice < top_k; ++choice) total += weights[choice] = power(experts[choice]);
    if (!routing.normalised) {
      total = 0;
      for (int expert = 0; expert < count; ++expert) total += power(expert);
    }
  }
  for (int choice = 0; choice < top_k; ++choice) weights[choice] = weights[choice] / total * routing.scale;
}

}  // namespace

void Program::sort_by_expert(int rows, int experts, int top_k, int alignment) {
  Dispatch& dispatch = dispatch_;
  dispatch.counts.assign(experts, 0);
  dispatch.starts.resize(experts);
  dispatch.slots.resize(rows * top_k);
  dispatch.filled.resize(rows * top_k);
  for (int pair = 0; pair < rows * top_k; ++pair)
    dispatch.slots[pair] = dispatch.counts[dispatch.experts[pair]]++;
  int before[kMostExperts];  // the pairs of earlier experts
  for (int expert = 0, start = 0, pairs = 0; expert < experts; ++expert) {
    dispatch.starts[expert] = std::exchange(start, start + round_up(dispatch.counts[expert], alignment));
    before[expert] = std::exchange(pairs, pairs + dispatch.counts[expert]);
  }
  for (int row = 0, pair = 0; row < rows; ++row) {
    for (int choice = 0; choice < top_k; ++choice, ++pair) {
      const int expert = dispatch.experts[pair], rank = dispatch.slots[pair];
      dispatch.slots[pair] += dispatch.starts[expert];
      dispatch.filled[before[expert] + rank] = {dispatch.slots[pair], row};
    }
  }
}

// A task is one panel of one expert, with some of its rows. So there is work for every thread, whether each
// expert has a few rows or one has them all.
int Program::multiply_experts(const std::vector<WeightHandle>& weights, Epilogue epilogue, Rows output,
                              Gate gate) {
  const int panels = weights[0]->panels;
  expert_rows_.clear();
  for (size_t expert = 0; expert < weights.size(); ++expert) {
    const int start = dispatch_.starts[expert], count = dispatch_.counts[expert];
    if (count == 0) continue;
    const int threads =
        divide_up<int64_t>(int64_t{count} * machine_->pool.threads(), dispatch_.filled.size());
    const int task_rows = rows_per_task(*weights[expert], count, threads);
    for (int first = 0; first < count; first += task_rows)
      expert_rows_.push_back(
          {weights[expert].get(), start + first, start + std::min(first + task_rows, count)});
  }
  return spread(static_cast<int>(expert_rows_.size()) * panels, [&](int task, int) {
    const ExpertRows& own = expert_rows_[task / panels];
    own.weight->format->multiply({own.weight, expert_operand_, epilogue, output, gate}, task % panels,
                                 own.first, own.end, nullptr);
  });
}

Program::Handle Program::add_experts(const Handle& residual, Experts given, Norm norm) {
  const auto experts = std::make_shared<const Experts>(std::move(given));
  const Routing& routing = experts->routing;
  require_alike(*machine_, experts->gate_ups);
  require_alike(*machine_, experts->downs);
  const Weight *gate_up = experts->gate_ups[0].get(), *down = experts->downs[0].get();
  const int count = static_cast<int>(experts->downs.size()), top_k = routing.top_k;
  require_input(residual, *gate_up);
  require(count <= kMostExperts && experts->gate_ups.size() == experts->downs.size() && experts->router &&
              experts->router->channels == count &&
              (!routing.sigmoid || routing.bias.size() == experts->downs.size()),
          "each of at most 2,048 experts needs its weights and a channel of the router");
  require(routing.kept_groups > 0 && routing.kept_groups <= routing.groups && count % routing.groups == 0 &&
              (routing.kept_groups == routing.groups || count / routing.groups > 1) && top_k > 0 &&
              top_k <= count / routing.groups * routing.kept_groups,
          "the routing does not fit the number of experts");
  require(down->width == gated_width(*gate_up) && down->channels == gate_up->width,
          "an expert's two weights do not fit each other");

  const bool sampled = residual->sampled;
  const int alignment = std::lcm(gate_up->format->tile_rows, down->format->tile_rows);
  const int slots = max_rows_ * top_k + count * alignment;
  expert_operand_.reserve(*machine_, slots, std::max(gate_up->padded_width, down->padded_width));
  reserve_scratch(down->padded_width);
  const Handle logits = new_rows(count, sampled), gated = new_rows(down->width, sampled, slots),
               results = new_rows(down->channels, sampled, slots);
  const auto for_each_slot = [this](const auto& work) {
    const int filled = static_cast<int>(dispatch_.filled.size());
    return spread(divide_up(filled, kTaskSlots), [&](int task, int thread) {
      for (int at = task * kTaskSlots; at < std::min((task + 1) * kTaskSlots, filled); ++at)
        work(dispatch_.filled[at].first, dispatch_.filled[at].second, thread);
    });
  };

  record_linear("router", residual, experts->router,
                experts->router_norm.gain.empty() ? norm : experts->router_norm, Epilogue::store,
                logits->rows);
  record("routing", [=, rows = residual->rows, logits = logits->rows, norm = padded(norm, gate_up->width)] {
    const int total = row_count(sampled), task_rows = rows_to_prepare(*gate_up);
    dispatch_.experts.resize(total * top_k);
    dispatch_.weights.resize(total * top_k);
    spread(divide_up(total, task_rows), [&](int task, int thread) {
      const int first = task * task_rows, end = std::min(first + task_rows, total);
      gate_up->format->prepare(*gate_up, rows, norm, operand_, first, end, scratch(thread));
      for (int row = first; row < end; ++row)
        route(experts->routing, logits.row(row), count, &dispatch_.experts[row * top_k],
              &dispatch_.weights[row * top_k]);
    });
    sort_by_expert(total, count, top_k, alignment);
    return for_each_slot([&](int slot, int row, int) {
      gate_up->format->copy_row(*gate_up, operand_, row, expert_operand_, slot);
    });
  });
  record("gated experts", [=, gated = gated->rows] {
    return multiply_experts(experts->gate_ups, Epilogue::gate, gated, experts->gate);
  });
  record("norm and quantise", [=, gated = gated->rows, none = Norm{}] {
    return for_each_slot([&](int slot, int, int thread) {
      down->format->prepare(*down, gated, none, expert_operand_, slot, slot + 1, scratch(thread));
    });
  });
  record("down experts", [=, results = results->rows] {
    return multiply_experts(experts->downs, Epilogue::store, results, {});
  });
  const Handle output = experts->apart ? new_rows(down->channels, sampled) : residual;
  // In the order of the row's own choices, which its batch cannot change.
  record("sum of experts", [=, rows = output->rows, results = results->rows] {
    return spread(row_count(sampled), [&](int row, int) {
      if (experts->apart) std::fill_n(rows.row(row), rows.width, 0.f);
      for (int pair = row * top_k; pair < (row + 1) * top_k; ++pair)
        isa_.add_scaled(rows.row(row), results.row(dispatch_.slots[pair]), dispatch_.weights[pair],
                        rows.width);
    });
  });
  return output;
}

// A task takes one head of some rows from start to end. The kernels read and write whole padded rows, so it
// works on copies.
Program::Handle Program::head_linear(const Handle& input, std::vector<WeightHandle> weights) {
  constexpr int kTaskTiles = 4;
  require_own(input);
  require_alike(*machine_, weights);
  const Weight* shape = weights[0].get();
  const int heads = static_cast<int>(weights.size()), task_rows = kTaskTiles * shape->format->tile_rows;
  const int slots = machine_->pool.threads() * task_rows;
  require(input->rows.width == heads * shape->width, "the heads' width differs from their input's");
  operand_.reserve(*machine_, slots, shape->padded_width);
  reserve_scratch(shape->padded_width);
  const bool sampled = input->sampled;
  const Handle output = new_rows(heads * shape->channels, sampled),
               copies = new_rows(shape->width, sampled, slots),
               results = new_rows(shape->channels, sampled, slots);
  record("head linear",
         [=, from = input->rows, to = output->rows, copies = copies->rows, results = results->rows] {
           const int count = row_count(sampled), parts = divide_up(count, task_rows);
           return spread(heads * parts, [&](int task, int thread) {
             const int head = task / parts, first = task % parts * task_rows,
                       rows = std::min(task_rows, count - first);
             const int own = thread * task_rows;
             for (int i = 0; i < rows; ++i)
               std::copy_n(from.row(first + i) + head * copies.width, copies.width, copies.row(own + i));
             shape->format->prepare(*shape, copies, {}, operand_, own, own + rows, scratch(thread));
             for (int panel = 0; panel < shape->panels; ++panel)
               shape->format->multiply({weights[head].get(), operand_, Epilogue::store, results}, panel, own,
                                       own + rows, nullptr);
             for (int i = 0; i < rows; ++i)
               std::copy_n(results.row(own + i), results.width, to.row(first + i) + head * results.width);
           });
         });
  return output;
}
