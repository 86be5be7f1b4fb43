// A model's forward pass, recorded once from Python and replayed for each step without the interpreter.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <tuple>

#include "machine.h"

// Activations as Python holds them. A buffer is reused once Python has let go of it.
struct Activations {
  Rows rows;
  bool sampled;  // only the rows that sample, not one for each token
  std::shared_ptr<float> memory;
};

struct CacheSpec {
  Format format;
  int heads, kv_heads, head_dim, pages;
  std::vector<float> rotary;  // [position][cosines, sines]
  bool causal;
};

// tokens, tokens cached before them, block table, last rows to sample, whether the banned tokens apply
using ChunkRequest = std::tuple<std::vector<int>, int, std::vector<int>, int, bool>;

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

  Handle embed(WeightHandle table, std::vector<float> offset);
  Handle linear(const Handle& input, WeightHandle weight, Norm norm);
  Handle gated_linear(const Handle& input, WeightHandle weight, Norm norm);
  void add_linear(const Handle& residual, const Handle& input, WeightHandle weight);
  void argmax_linear(const Handle& input, WeightHandle weight, Norm norm, std::vector<int> banned);
  Handle attention(const Handle& qkv, AttentionSpec spec);
  void write_kv(const Handle& kv, const Program& other, const AttentionSpec& spec);
  Handle sampled_rows(const Handle& input);

  // Has the system supply the first pages of every layer now, not at their first use. Clears them.
  void commit_pages(int pages);

  // The chosen token of each row that samples; -1 where the best logit is not finite.
  std::vector<int> run(const std::vector<ChunkRequest>& requests);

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

  Handle new_rows(int width, bool sampled);
  void record(const std::string& name, std::function<int()> operation);
  void record_linear(const std::string& name, const Handle& input, WeightHandle weight, Norm norm,
                     Epilogue epilogue, Rows output);
  void record_kv_write(std::shared_ptr<const Attention> layer);
  void require_own(const Handle& activations) const;
  void plan_rows(const std::vector<ChunkRequest>& requests);
  void plan_pieces();
  int cut_tiles(int tile_queries);
  void plan_attention();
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
  std::map<int, std::shared_ptr<const Attention>> layers_;
  std::vector<int> banned_;
  int vocabulary_ = std::numeric_limits<int>::max();

  // Shared by all linear layers, and as wide as the widest.
  int operand_width_ = 0;
  Memory operand_;
  std::shared_ptr<float> operand_scales_, scratch_;
  std::shared_ptr<GroupScale> operand_groups_;
  Operand operand() const { return {operand_.get(), operand_scales_.get(), operand_groups_.get()}; }

  // The step being run.
  std::vector<int> tokens_, sampled_, chosen_;
  std::vector<char> bans_;
  std::vector<Chunk> chunks_;
  std::vector<PagePiece> pieces_;
  std::vector<QueryTile> tiles_;
  std::vector<Partial> partials_;
  std::vector<std::atomic<int>> finished_;
  std::vector<Best> best_;  // [thread][row]
};
