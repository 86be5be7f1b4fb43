// A model's forward pass, recorded once from Python and replayed for each step without the interpreter.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "machine.h"

// Activations as Python holds them. A buffer is reused once Python has let go of it.
struct Activations {
  Rows rows;
  bool sampled;  // only the rows that sample, not one for each token
  int capacity;  // in rows
  std::shared_ptr<float> memory;
};

// The fields of Python's CacheGroup.
struct CacheGroup {
  int heads, kv_heads, head_dim, pages;
  std::vector<float> rotary;  // [position][cosines, sines]
  int latent;
  std::vector<int> layers;
  int table;  // which of a chunk's block tables it uses
  std::vector<float> long_rotary;

  size_t positions() const { return rotary.size() / (head_dim - latent); }
};

struct CacheSpec {
  KvFormat format;
  std::vector<CacheGroup> groups;
  bool causal;
  int slots, drafts;

  const CacheGroup& group_of(int layer) const {
    for (const CacheGroup& group : groups)
      if (std::count(group.layers.begin(), group.layers.end(), layer)) return group;
    return groups[0];
  }
};

// The fields of Python's Routing.
struct Routing {
  int top_k;
  bool normalised, sigmoid;
  int groups, kept_groups;
  float scale;
  std::vector<float> bias;
};

struct Experts {
  Routing routing;
  Gate gate;
  std::shared_ptr<Weight> router;
  std::vector<std::shared_ptr<Weight>> gate_ups, downs;
  Norm router_norm;
  bool apart;
};

// Memory for an Operand, as large as the largest that was asked for.
struct OperandBuffer : Operand {
  OperandBuffer() : Operand{} {}
  void reserve(Machine& machine, int rows, int padded_width) {
    rows += kMostTileRows;
    if (rows <= rows_ && padded_width <= width_) return;
    rows_ = std::max(rows_, rows), width_ = std::max(width_, padded_width);
    const size_t values = static_cast<size_t>(rows_) * width_;
    memory_ = machine.arena.allocate(values * sizeof(float) + values / kPageTokens * sizeof(GroupScale) +
                                     rows_ * sizeof(float));
    data = memory_.get();
    groups = reinterpret_cast<GroupScale*>(data + values * sizeof(float));
    scales = reinterpret_cast<float*>(groups + values / kPageTokens);
  }

 private:
  Memory memory_;
  int rows_ = 0, width_ = 0;
};

// With fewer attention tiles per thread than this, their contexts are split between threads too.
constexpr int kTilesPerThread = 4;
// Below this many rows, handing a small operation to other threads costs more than doing it.
constexpr int kRowsWorthSharing = 4;

Norm padded(Norm norm, int width);
Norm input_norm(Norm norm, const Weight& weight);
int gated_width(const Weight& weight);
int rows_to_prepare(const Weight& weight);
int rows_per_task(const Weight& weight, int rows, int threads);

// The fields of Python's StateSlots.
struct StateSlots {
  int own = -1;
  std::optional<int> source;
  std::vector<std::pair<int, int>> saves;
  int drafted = 0;
};

// The fields of Python's Chunk.
struct ChunkRequest {
  std::vector<int> tokens;
  int start;
  std::vector<std::vector<int>> tables;
  int samples;
  bool bans_eos;
  std::vector<SamplingParams> sampling;
  bool long_rope;
  std::optional<int> logprobs;
  std::vector<int> scored;
  std::vector<float> states;  // [token][column]
  StateSlots slots;
};

// The fields of Python's Logprobs.
using Logprobs = std::pair<float, std::vector<std::pair<int, float>>>;

struct Head;

class Program {
 public:
  using Handle = std::shared_ptr<Activations>;
  using WeightHandle = std::shared_ptr<Weight>;

  // How long an operation has taken over all steps, and into how many tasks it last split.
  struct Cost {
    double seconds = 0;
    int tasks = 0;
  };

  Program(std::shared_ptr<Machine> machine, int max_rows, CacheSpec cache_spec);

  Handle embed(WeightHandle table, std::vector<float> offset, float scale);
  Handle given_states(int width);
  Handle join(const std::vector<std::pair<Handle, Norm>>& parts);
  Handle linear(const Handle& input, WeightHandle weight, Norm norm);
  Handle gated_linear(const Handle& input, WeightHandle weight, Norm norm, bool gelu);
  void add_linear(const Handle& residual, const Handle& input, WeightHandle weight);
  void add_normed(const Handle& residual, const Handle& input, Norm norm, float kept);
  void gelu_gate(const Handle& gates, const Handle& ups);
  Handle columns(const Handle& input, int first, int width);
  Handle add_experts(const Handle& residual, Experts experts, Norm norm);
  Handle head_linear(const Handle& input, std::vector<WeightHandle> weights);
  void sample_linear(const Handle& input, WeightHandle weight, Norm norm, std::vector<int> banned,
                     std::vector<float> offset, float cap);
  Handle logits(const Handle& input, WeightHandle weight, Norm norm, std::vector<float> offset, float cap);
  Handle attention(const Handle& qkv, AttentionSpec spec);
  Handle latent_attention(const Handle& queries, const Handle& rotary_queries, const Handle& kv,
                          AttentionSpec spec);
  void write_kv(const Handle& kv, const Program& other, const AttentionSpec& spec);
  Handle delta_net(const Handle& qkvz, const Handle& gates, DeltaNetSpec spec);
  void sigmoid_gate(const Handle& input, const Handle& gates);
  Handle sampled_rows(const Handle& input);

  // Has the system supply the first pages of the first group's layers now, not at their first use. Clears
  // them.
  void commit_pages(int pages);

  // The chosen token of each row that samples; -1 where the best logit is not finite.
  std::vector<int> run(const std::vector<ChunkRequest>& requests);

  const std::vector<Logprobs>& logprobs() const { return logprobs_; }  // of the last step

  int rows_held(const Handle& activations) const {
    require_own(activations);
    return row_count(activations->sampled);
  }
  const std::map<std::string, Cost>& costs() const { return costs_; }
  // The last step's operations in order, each with its seconds.
  std::vector<std::pair<std::string, double>> timeline() const;

 private:
  struct Operation {
    std::map<std::string, Cost>::iterator kind;
    std::function<int()> run;
    double seconds;
  };

  // A row whose logits are wanted. Those that choose a token come before those that only score one.
  struct SampledRow {
    int row, chunk;
    const SamplingParams* draw;  // without one it takes its best logit
    std::optional<int> top;      // if it scores
    int place, next_token;       // in `logprobs_`; for a row that does not choose it
  };

  // A step's rows, sorted by the experts that take them. Each pair of a row and an expert has a slot, and an
  // expert's slots begin with a tile.
  struct Dispatch {
    std::vector<int> experts, slots;          // [row][choice]
    std::vector<float> weights;               // [row][choice]
    std::vector<int> counts, starts;          // [expert]
    std::vector<std::pair<int, int>> filled;  // each slot in use, with its row
  };

  struct alignas(kApartBytes) FinishedSegments {
    std::atomic<int> count{0};
  };

  // A chunk may go on from a state at any position beyond `folded`, up to `end`.
  struct StateSpan {
    int folded, end;
  };

  struct StatePlan {
    int slot, source;
    std::vector<StatePiece> pieces;
  };

  // Some of an expert's slots.
  struct ExpertRows {
    const Weight* weight;
    int first, end;
  };

  Handle new_rows(int width, bool sampled, int capacity = 0);
  void require_input(const Handle& input, const Weight& weight);
  void reserve_scratch(int padded_width);
  float* scratch(int thread) const { return scratch_.get() + static_cast<size_t>(thread) * scratch_width_; }
  size_t best_stride() const { return max_rows_ + kApartBytes / sizeof(Best); }
  Best* best(int thread) const { return best_.get() + thread * best_stride(); }
  int prepare_rows(const Weight& weight, const Rows& rows, const Norm& norm, int count);
  int multiply_rows(const Linear& linear, int count);
  void sort_by_expert(int rows, int experts, int top_k, int alignment);
  int multiply_experts(const std::vector<WeightHandle>& weights, Epilogue epilogue, Rows output, Gate gate);
  std::shared_ptr<const Head> new_head(const Handle& input, WeightHandle weight, Norm norm,
                                       std::vector<float> offset, float cap);
  void adjust(const Head& head, int row, float* logits) const;
  int choose_token(const Head& head, int row, float* logits);
  void plan_samples(const std::vector<ChunkRequest>& requests);
  Handle record_attention(AttentionSpec spec, const Handle& queries, Rows rotary_queries, Rows kv);
  void record(const std::string& name, std::function<int()> operation);
  void record_linear(const std::string& name, const Handle& input, WeightHandle weight, Norm norm,
                     Epilogue epilogue, Rows output, Gate gate = {});
  void record_by_row(const std::string& name, bool sampled, std::function<void(int)> work);
  void record_kv_write(std::shared_ptr<const Attention> layer);
  void require_own(const Handle& activations) const;
  void plan_rows(const std::vector<ChunkRequest>& requests);
  void plan_pieces();
  void plan_states(const std::vector<ChunkRequest>& requests);
  int cut_tiles(const Attention& layer, int most_queries);
  void split_tiles();
  void plan_attention(const Attention& layer);
  int row_count(bool sampled) const { return static_cast<int>(sampled ? sampled_.size() : tokens_.size()); }

  template <class Work>
  int spread(int tasks, const Work& work) {
    machine_->pool.run(tasks, work);
    return tasks;
  }

  const std::shared_ptr<Machine> machine_;
  const Isa& isa_;
  const int max_rows_;
  const CacheSpec cache_spec_;
  std::vector<Operation> operations_;
  std::map<std::string, Cost> costs_;
  std::vector<Handle> buffers_;
  std::vector<Memory> caches_;
  std::shared_ptr<int> cached_tokens_;  // [page][slot], for the penalties
  std::map<int, std::shared_ptr<const Attention>> layers_;
  std::vector<StateSpan> state_spans_;  // [slot]
  std::vector<int> banned_;
  size_t state_width_ = 0;
  int vocabulary_ = std::numeric_limits<int>::max(), head_channels_ = 0;  // a draft's may be fewer

  // Shared by all linear layers, and as wide as the widest.
  OperandBuffer operand_, expert_operand_;
  int scratch_width_ = 0;
  std::shared_ptr<float> scratch_;  // a row for each thread

  // The step being run.
  std::vector<int> tokens_, chosen_;
  std::vector<SampledRow> sampled_;
  std::vector<int> sampled_places_;   // of each row that is among those
  std::vector<const float*> states_;  // [row]
  std::vector<Logprobs> logprobs_;
  Dispatch dispatch_;
  std::vector<ExpertRows> expert_rows_;
  std::vector<char> bans_;
  std::vector<Chunk> chunks_;
  std::vector<PagePiece> pieces_;
  std::vector<StatePlan> state_plans_;
  std::vector<QueryTile> tiles_;
  std::vector<int> task_starts_;          // each attention task's first tile, and the end of the last
  std::tuple<int, int, bool> tiled_for_;  // the query heads, KV heads and `sampled_only` of those
  std::vector<Partial> partials_;
  std::vector<FinishedSegments> finished_;
  std::shared_ptr<Best> best_;  // [thread][row]
};
