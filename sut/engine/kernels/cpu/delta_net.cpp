// Recording a gated delta net, and following the slots that hold its state.
#include <set>

#include "program.h"

Program::Handle Program::delta_net(const Handle& qkvz, const Handle& gates, DeltaNetSpec spec) {
  constexpr int kTaps = StateLayout::kTaps;
  require_own(qkvz);
  require_own(gates);
  const int heads = spec.heads, values = heads * spec.value_dim;
  require(spec.key_heads > 0 && heads > 0 && heads % spec.key_heads == 0 && spec.key_dim > 0 && values > 0,
          "a delta net's heads must be a multiple of its key heads");
  const size_t channels = 2 * spec.key_heads * spec.key_dim + values;
  const int taps = static_cast<int>(spec.filters.size() / channels);
  require(taps > 0 && taps <= kTaps && spec.filters.size() % channels == 0 &&
              static_cast<int>(spec.rates.size()) == heads &&
              static_cast<int>(spec.norm.gain.size()) == values,
          "a delta net needs a filter for each channel, a rate for each head and a gain for each output");
  require(!qkvz->sampled && !gates->sampled && qkvz->rows.width == static_cast<int>(channels) + values &&
              gates->rows.width == 2 * heads,
          "a delta net takes every token's queries, keys, values and gates");
  require(cache_spec_.slots > 0 && cache_spec_.drafts >= 0, "a delta net needs slots for its state");
  spec.norm.gain.resize(values + StateLayout::kLine);
  const StateLayout layout(spec.key_dim, spec.value_dim, cache_spec_.drafts);
  const Handle output = new_rows(values, false);
  const auto net = std::make_shared<DeltaNet>(DeltaNet{std::move(spec), layout,
                                                       std::vector<float>(heads * kTaps * layout.input()),
                                                       qkvz->rows, gates->rows, output->rows});
  for (int head = 0; head < heads; ++head)
    for (int part = 0; part < 3; ++part)
      for (int i = 0; i < (part < 2 ? net->key_dim : net->value_dim); ++i)
        for (int tap = 0; tap < taps; ++tap)
          net->head_filters[((head + 1) * kTaps - taps + tap) * layout.input() + part * layout.keys + i] =
              net->filters[(net->columns(head)[part] + i) * taps + tap];
  reserve_scratch(layout.scratch());
  const auto memory = machine_->allocate<float>(layout.size() * heads * cache_spec_.slots);
  record("delta net", [this, net, memory, heads, size = layout.size()] {
    return spread(static_cast<int>(state_plans_.size()) * heads, [&](int task, int thread) {
      const StatePlan& plan = state_plans_[task / heads];
      const int head = task % heads;
      const auto state = [&](int slot) {
        return memory.get() + (static_cast<size_t>(slot) * heads + head) * size;
      };
      if (plan.source != plan.slot) std::copy_n(state(plan.source), size, state(plan.slot));
      for (const StatePiece& piece : plan.pieces) {
        if (piece.start < piece.end) isa_.delta_net(*net, head, piece, state(plan.slot), scratch(thread));
        if (piece.save >= 0) std::copy_n(state(plan.slot), size, state(piece.save));
      }
    });
  });
  return output;
}

// Cuts each chunk where its state is saved. A copy that is made later serves as well, while it can still be
// taken back that far.
void Program::plan_states(const std::vector<ChunkRequest>& requests) {
  state_plans_.clear();
  state_spans_.resize(cache_spec_.slots);
  std::set<int> written;
  const auto write = [&](int slot) {
    require(slot >= 0 && slot < cache_spec_.slots && written.insert(slot).second,
            "a state's slot lies outside the cache, or a step writes it twice");
  };
  for (size_t at = 0; cache_spec_.slots && at < requests.size(); ++at) {
    const StateSlots& slots = requests[at].slots;
    const Chunk& chunk = chunks_[at];
    StatePlan& plan = state_plans_.emplace_back(StatePlan{slots.own, slots.source.value_or(slots.own)});
    write(plan.slot);
    require(plan.source >= 0 && plan.source < cache_spec_.slots, "a state's slot lies outside the cache");
    StateSpan span = chunk.start ? state_spans_[plan.source] : StateSpan{-1, 0};
    require(span.folded < chunk.start && chunk.start <= span.end,
            "the state is not that of the chunk's start");
    require(slots.drafted >= 0 && slots.drafted <= cache_spec_.drafts,
            "the state has no room for this draft");
    const int end = chunk.start + chunk.tokens, folded = std::max(end - 1 - slots.drafted, span.folded);
    span.end = chunk.start;
    const auto advance = [&](int position, int save) {
      const StateSpan next = position <= folded ? StateSpan{position - 1, position} : StateSpan{folded, end};
      plan.pieces.push_back(
          {chunk.first_row + span.end - chunk.start, span.end, next.end, span.folded, next.folded, save});
      return span = next;
    };
    int last = chunk.start;
    for (const auto& [position, slot] : slots.saves) {
      write(slot);
      require(std::exchange(last, position) < position && position <= end, "a save lies outside its chunk");
      state_spans_[slot] = advance(position, slot);
    }
    state_spans_[plan.slot] = advance(end, -1);
  }
  for (const StatePlan& plan : state_plans_)
    require(plan.source == plan.slot || !written.count(plan.source), "a step writes a state that it copies");
}
