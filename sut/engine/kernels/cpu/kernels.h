// The plain data that kernels work on, and the table of kernels that each instruction set provides.
#pragma once

#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "memory.h"

enum class KvFormat { float32, bfloat16, int8 };

constexpr int value_bytes(KvFormat format) {
  return format == KvFormat::float32 ? 4 : format == KvFormat::bfloat16 ? 2 : 1;
}

// Integers are Hadamard-rotated in spans of a power of two between these, longest first. Rows pad to
// the least.
constexpr int kRotation = 64, kMostRotation = 512;
constexpr int kPageTokens = 32;   // the widest panel, so a page of keys is a whole number of panels
constexpr int kSegmentPages = 4;  // softmax is taken per segment, at fixed positions, whatever the batch
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kMostTaskTiles = 4;  // full tiles of queries that read a segment together, or more short ones
constexpr int kMaxHeadDim = 576;   // DeepSeek's latent with its rotary key
constexpr int kMxGroup = 32;       // the MXFP4 values that share an exponent
constexpr int kMostGroup = 128;    // columns that share a scale
constexpr int kNoWindow = 1 << 30;
constexpr int kMostTileRows = 32;
constexpr int kInt4Zero = 8;      // of all int4 weights but an asymmetric checkpoint's
constexpr int kSparseZero = 128;  // sparse weights are unsigned, with this offset
// The scales that int4 tries for a group: its lowest step stands for this many twentieths of the largest
// value.
constexpr int kMostTwentieths = 23, kLeastTwentieths = 14;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

struct WeightFormat;

// A matrix [channels, width] cut into panels of a few vectors of channels: [panel][word][channel], where a
// 32-bit word holds 1, 2 or 4 neighbouring values of one channel. Matmuls then need no horizontal sums.
struct Weight {
  const WeightFormat* format;
  int channels, width, padded_width, panels;
  int group;     // grouped formats: the columns that share a scale
  bool rotated;  // grouped formats; plain int8 always is
  size_t panel_bytes;
  Memory memory, vectors;
  float* scales;  // per channel
  int32_t* sums;  // per channel, int8 only: undoes the offset of unsigned activations
  float* bias;
  Memory exact;  // null, or the same matrix row by row in bfloat16, for the few rows that a step reads whole
  std::vector<float> centre, input_scales;  // as in Python's Matrix, or empty
  std::vector<size_t> starts;               // once squeezed, where each panel begins and the last one ends
  std::shared_ptr<Weight> for_sampling;  // of an lm_head that is fine enough only to find the best few tokens
  bool has_zeros = false;                // int4: whether some group's zero is not kInt4Zero

  int groups() const { return padded_width / group; }
  size_t start(int panel) const { return starts.empty() ? panel * panel_bytes : starts[panel]; }
  size_t bytes() const { return start(panels) + (exact ? size_t{2} * channels * width : 0); }
  float exact_value(int channel, int column) const {
    const auto* halves = reinterpret_cast<const uint16_t*>(exact.get());
    const uint32_t bits = uint32_t{halves[static_cast<size_t>(channel) * width + column]} << 16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return centre.empty() ? value : value - centre[column];
  }
};

// float32 activations, a row per token. Columns from `width` up to a multiple of kRotation hold zeros.
struct Rows {
  float* data;
  int width, stride;
  float* row(int index) const { return data + static_cast<size_t>(index) * stride; }
};

// A stored weight stands for (weight - zero) * scale.
struct ScaleAndZero {
  float scale, zero;
};

// Channels to pack, row by row. They are `floats`, or else a checkpoint's bfloat16 `halves` with the stages
// of Python's StagedReader, each of which may be empty.
struct Piece {
  const float* floats;
  const char* halves;
  std::vector<float> centre, columns, factors;
};

// Of one row's activations in one group of columns. Their sum takes the weights' zero out of a dot product.
struct GroupScale {
  float scale, minus_sum;
  int32_t starts;      // what a sum begins at, to take the weights' middle out; of each strand in short sums
  int32_t pair_start;  // the same for the Winograd tile
};

// A linear layer's input in the form that its kernel reads: [tile][block][row in tile][value].
struct Operand {
  char* data;
  float* scales;  // per row, integers only
  GroupScale* groups;
};

struct Norm {
  std::vector<float> gain;  // padded with zeros; empty for no norm
  float epsilon = 0;
  bool only_gain = false;  // rows that a matmul takes are then not divided by their size
};

struct Candidate {
  float logit = kMinusInfinity;
  int token = -1;
  // The lowest token wins a tie, so the order in which candidates come does not matter.
  bool beats(const Candidate& other) const {
    return logit > other.logit || (logit == other.logit && token < other.token);
  }
};

// A row's highest logits, best first. int8 often swaps two close ones, and hardly ever moves one further.
struct Best {
  static constexpr int kCount = 4;
  Candidate finalists[kCount];
  const Candidate& last() const { return finalists[kCount - 1]; }
  void offer(Candidate candidate) {
    for (Candidate& finalist : finalists)
      if (candidate.beats(finalist)) std::swap(candidate, finalist);
  }
};

enum class Epilogue { store, add, gate, argmax };

// SiLU of the gate times up, or else GELU in its tanh form. With a limit it is gpt-oss's:
// g * sigmoid(alpha * g) * (up + 1), with g and up held within the limit.
struct Gate {
  float limit = 0, alpha = 1;
  bool gelu = false;
};

struct Linear {
  const Weight* weight;
  Operand input;
  Epilogue epilogue;
  Rows output;  // argmax: the logits, unless its data is null
  Gate gate;
  const std::vector<int>* banned;  // argmax: tokens that the rows marked in `bans` may not take
  const char* bans;
};

// How one row's token is drawn.
struct SamplingParams {
  float temperature;
  int top_k;  // 0 for all
  float top_p, penalty;
  double uniform;
  float min_p, presence, frequency;
  int prompt_length;
  std::vector<std::pair<int, float>> bias;
  std::optional<std::vector<uint32_t>> mask;
};

// One sequence's share of a step.
struct Chunk {
  int first_row, tokens, start;    // `start` tokens are cached already
  const std::vector<int>* tables;  // a block table for each group of layers
  int samples;                     // how many of its last tokens sample
  bool long_rope;
  int read;  // those, and the ones before them that only score
};

// What a page keeps beside each int8 key and value.
struct PageScales {
  float keys[kPageTokens];
  float key_offsets[kPageTokens];  // scaled; each undoes the offset of unsigned queries
  // A value's scale is added, as a logarithm, to its score. That leaves the weights of the int8 values in
  // [0, 1], whatever their scales; the inverse takes it out of softmax's denominator again. The
  // logarithm also has the score of the mean query, which every query lacks.
  float log_values[kPageTokens], inverse_values[kPageTokens];
};

constexpr int padded_head(KvFormat format, int head_dim) {
  return round_up(head_dim, format == KvFormat::int8 ? kRotation : kPageTokens);
}

// One KV head's part of a page: its keys as panels of tokens, its values as panels of dimensions, and for
// int8 their scales. Both of attention's matmuls then run on the linear layers' tile.
// A latent is its own value, so only keys are kept.
constexpr size_t head_page_bytes(KvFormat format, int head_dim, bool latent) {
  return size_t{latent ? 1u : 2u} * kPageTokens * padded_head(format, head_dim) * value_bytes(format) +
         (format == KvFormat::int8 ? sizeof(PageScales) : 0);
}

// What the model asks of one layer's attention: the fields of Python's AttentionSpec.
struct AttentionSpec {
  int layer, window;
  Norm query_norm, key_norm;
  float scale;               // of the scores; 0 for the usual one
  std::vector<float> sinks;  // for each head, or empty
  bool sampled_only;
  Norm value_norm;
  bool shares_kv;
  std::vector<float> query_means;  // a padded head for each KV head, or empty
};

// One layer's attention, with the memory that it works on.
struct Attention : AttentionSpec {
  KvFormat format;
  int heads, kv_heads, head_dim, padded_dim;
  int latent;  // the first values of a key, which RoPE leaves and which are its value too; 0 for none
  bool causal;
  int table;  // which of a chunk's
  char* cache;
  size_t page_bytes;                         // of one head
  const float *rotary, *long_rotary;         // [position][cosines, sines]
  Rows queries, rotary_queries, kv, output;  // only with a latent are a query's rotary values apart
  const std::vector<int>* places;  // of the step's rows, if the queries and the output have only sampled ones

  const float* query_mean(int kv_head) const {
    return query_means.empty() ? nullptr : &query_means[kv_head * padded_dim];
  }
  int row(const Chunk& chunk, int position) const {
    const int own = chunk.first_row + position - chunk.start;
    return places ? (*places)[own] : own;
  }
  const float* angles(const Chunk& chunk, int position) const {
    return (chunk.long_rope ? long_rotary : rotary) + static_cast<size_t>(position) * (head_dim - latent);
  }
  int value_dim() const { return latent ? latent : head_dim; }
  int padded_values() const { return padded_head(format, value_dim()); }
  int group() const { return heads / kv_heads; }
  char* page(const Chunk& chunk, int place, int kv_head) const {
    const int number = chunk.tables[table][place];
    return cache + (static_cast<size_t>(number) * kv_heads + kv_head) * page_bytes;
  }
};

// Consecutive tokens of a chunk that fall in one page.
struct PagePiece {
  const Chunk* chunk;
  int first_token, tokens;
  int position() const { return chunk->start + first_token; }
  int row() const { return chunk->first_row + first_token; }
};

// Softmax over some keys, not yet normalised.
struct alignas(64) Partial {
  float sums[16];  // per lane
  float values[kMaxHeadDim];
  float exponent;  // those stand for themselves times 2 to this power
};

// A tile of a chunk's queries, token by token and within that head by head, that share one KV head.
struct QueryTile {
  const Chunk* chunk;
  int kv_head, queries, first_position, first_head, last_position;
  int last_key;  // the position of the latest that any of them sees
  int first_segment, end_segment;
  // Set when a tile's segments are separate tasks. Whoever finishes last merges them.
  Partial* partials;
  std::atomic<int>* finished;
  int segments;
};

// The fields of Python's DeltaNetSpec.
struct DeltaNetSpec {
  int key_heads, heads, key_dim, value_dim;
  std::vector<float> filters;  // [channel][tap]
  std::vector<float> rates;
  Norm norm;
};

// One head's state, in floats: a matrix, the convolution's last inputs, and the last tokens' updates, which
// the matrix does not hold yet. Those two are rings by position, so a token is taken back by writing over it.
struct StateLayout {
  static constexpr int kLine = 16, kWidestStrip = 32, kTaps = 4;  // shorter filters are padded
  int keys, values, updates;                                      // the first two are padded too

  StateLayout(int key_dim, int value_dim, int drafts)
      : keys(round_up(key_dim, kLine)), values(round_up(value_dim, kWidestStrip)), updates(drafts + 1) {}
  int matrix() const { return keys * values; }
  int input() const { return 2 * keys + values; }
  int inputs() const { return kTaps - 1 + updates; }
  int update() const { return kLine + keys + values; }
  size_t size() const { return matrix() + inputs() * input() + updates * update(); }

  // The kernel takes this many tokens through one strip of the matrix while that is in L1.
  static constexpr int kTokens = 32;
  int token() const { return update() + keys + values; }
  int scratch() const { return matrix() + (kTokens + 1) * token(); }
};

struct DeltaNet : DeltaNetSpec {
  StateLayout layout;
  std::vector<float> head_filters;  // [head][tap][input]
  Rows qkvz, gates, output;

  // Where a head's query, key, value and output gate begin in a row of `qkvz`.
  std::array<int, 4> columns(int head) const {
    const int query = head / (heads / key_heads) * key_dim, keys = key_heads * key_dim;
    return {query, keys + query, 2 * keys + head * value_dim, 2 * keys + (heads + head) * value_dim};
  }
};

// Consecutive tokens of one sequence. The matrix holds the updates of `folded` tokens before them, and of
// `folded_after` afterwards.
struct StatePiece {
  int first_row, start, end, folded, folded_after;
  int save;  // the slot that then gets a copy of the state, or -1
};

// One format of weights on one instruction set. isa/formats.inl lists them all.
struct WeightFormat {
  std::string_view name;
  int panel;              // channels. In a gated weight, the first half are the gate's and the rest are up's
  int tile_rows;          // at most kMostTileRows
  int input_bytes;        // of an activation, as `rows_per_task` counts it
  bool grouped;           // whether it needs Weight::group
  int bits, group_bytes;  // a channel takes these for each column, and for each group
  // How a rotated row of activations is rounded: to how many bits, and how many of its values have a scale of
  // their own. That is 0 where the whole row has one, and kMostGroup where each of the weight's groups has.
  int input_bits, input_group;
  // `row` is padded, and may be overwritten. Null where a checkpoint's own bytes are packed.
  void (*pack)(const Weight&, int channel, float* row, const ScaleAndZero* stored);
  void (*unpack)(const Weight&, int channel, float* values);  // null unless it can hold the embedding
  void (*prepare)(const Weight&, const Rows&, const Norm&, const Operand&, int first_row, int end_row,
                  float* scratch);
  void (*copy_row)(const Weight&, const Operand& from, int row, const Operand& to, int to_row);
  // It must write no column of the output beyond the padding of Rows.
  void (*multiply)(const Linear&, int panel, int first_row, int end_row, Best*);
  double (*burn)(int rounds);  // multiplies in registers alone; returns the operations done. May be null
  int uncached_rows = 96;      // that a task takes even if they do not fit L2
};

struct WeightFormats {
  const WeightFormat* rows = nullptr;
  size_t count = 0;

  const WeightFormat* find(std::string_view name) const {
    for (size_t at = 0; at < count; ++at)
      if (rows[at].name == name) return rows + at;
    return nullptr;
  }
};

struct Isa {
  const char* name;
  bool (*supported)();
  int lanes;
  bool short_sums;  // see isa/x86/short_sums.inl
  WeightFormats formats;
  // Packs nothing, and is false, if halves are not numbers.
  bool (*pack)(const Weight&, int channel, const Piece&, int row, const ScaleAndZero* stored, float* scratch);
  int (*tile_queries)(KvFormat, int queries);  // given those of a chunk that share a KV head
  void (*store_kv)(const Attention&, const PagePiece&, int kv_head, const PagePiece& next, int next_head);
  void (*attend)(const Attention&, const QueryTile*, int count, const QueryTile& next);
  int (*draw_token)(float* logits, int count, const SamplingParams&);
  double (*log_sum)(float* logits, int count, Candidate* best, int ranked);
  void (*soft_cap)(float* logits, int count, float shift, float cap);
  void (*add_scaled)(float* to, const float* values, float factor, int count);
  void (*add_normed)(float* to, float kept, const float* values, const Norm&, int count);
  void (*gelu_gate)(float* gates, const float* ups, int count);
  void (*delta_net)(const DeltaNet&, int head, const StatePiece&, float* state, float* scratch);
  void (*sigmoid_gate)(float* values, int count, const float* gates, bool each_column);
  float (*read)(const char* memory, size_t bytes, bool in_streams);
  WeightFormats winograd_formats;  // most are the same ones again: see isa/x86/winograd.inl
};

#if defined(__x86_64__)
extern const Isa kAmx, kAvx512, kAvx512Vnni, kAvx512Bw, kAvx2;
#elif defined(__aarch64__)
extern const Isa kNeonI8mm, kNeonDot, kNeon;
#endif
extern const Isa kPortable;

const char* amx_obstacle();  // why a processor that has AMX cannot use it, or null

// Compiles the enclosed functions for an instruction set. Unlike a compiler flag, this leaves the inline
// functions of the headers above portable, whichever copy the linker keeps.
#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) \
  PRAGMA(GCC push_options)     \
  PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL PRAGMA(GCC unroll 16)

#define ISA_TABLE(name, supported, ...)                                                                 \
  {                                                                                                     \
    name, supported, kLanes, kShortSums<Unsigned>, {kFormats, std::size(kFormats)}, pack, tile_queries, \
        store_kv, attend, draw_token, log_sum, soft_cap, add_scaled, add_normed, gelu_gate, delta_net,  \
        sigmoid_gate, read, __VA_ARGS__                                                                 \
  }
