// An instruction set, its threads and the memory that weights are packed into.
#pragma once

#include <numeric>
#include <string>

#include "kernels.h"
#include "pool.h"

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Best first.
inline std::vector<const Isa*> compiled_isas() {
#if defined(__x86_64__)
  return {&kAmx, &kAvx512, &kAvx512Vnni, &kAvx512Bw, &kAvx2, &kPortable};
#elif defined(__aarch64__)
  return {&kNeonI8mm, &kNeonDot, &kNeon, &kPortable};
#else
  return {&kPortable};
#endif
}

inline std::vector<const Isa*> supported_isas() {
  std::vector<const Isa*> isas = compiled_isas();
  isas.erase(std::remove_if(isas.begin(), isas.end(), [](const Isa* isa) { return !isa->supported(); }),
             isas.end());
  return isas;
}

// Vector pipes that add but do not multiply. Both of Intel's 512-bit pipes multiply.
inline bool has_idle_adders() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

struct Machine {
  const Isa& isa;
  Pool pool;
  Arena arena;
  std::mutex busy;                    // the pool takes one caller at a time
  bool winograd = has_idle_adders();  // whether new weights take the Winograd tile, where there is one

  Machine(const Isa& isa, int threads) : isa(isa), pool(threads) {}

  template <class T>
  std::shared_ptr<T> allocate(size_t count) {
    return std::reinterpret_pointer_cast<T>(arena.allocate(count * sizeof(T)));
  }

  // Weights with zeros anywhere are faster than dense ones only where one instruction expands them.
  bool expands_sparse() const {
#if defined(__x86_64__)
    return isa.lanes == 16 && !isa.short_sums && __builtin_cpu_supports("avx512vbmi2");
#else
    return false;
#endif
  }

  // It has only the Winograd tile, and needs VBMI, which all of AMD's AVX-512 has.
  bool has_trellis() const { return has_idle_adders() && isa.winograd_formats.find("int4_trellis"); }

  bool gathers_sparse() const { return isa.short_sums; }

  const WeightFormat& format(const std::string& name) const {
    const WeightFormat *plain = isa.formats.find(name), *paired = isa.winograd_formats.find(name);
    require(plain || (paired && has_trellis()), "the kernels have no such format");
    return *(paired && (winograd || !plain) ? paired : plain);
  }

  Weight new_weight(const std::string& name, int channels, int width, int group, bool rotated, bool exact) {
    require(channels > 0 && width > 0 && width <= 1 << 17,
            "a weight needs channels, and a width from 1 to 131,072");
    const WeightFormat& own = format(name);
    const int padded_width = round_up(width, kRotation), panels = divide_up(channels, own.panel);
    const bool sparse = name == "sparse_int8";
    require(!sparse || (expands_sparse() && !rotated), "sparse weights need VBMI2, and are not rotated");
    require(name != "two_of_four" || (gathers_sparse() && !rotated),
            "2:4 weights are for x86 without VNNI, and are not rotated");
    require(!own.grouped ||
                (group > 0 && group % (rotated ? kRotation : kPageTokens) == 0 && padded_width % group == 0),
            "a weight's width must be whole groups, and a group whole blocks");
    require(group <= kMostGroup, "a group has at most 128 columns");
    require(own.pack || (group == kMxGroup && !rotated), "MXFP4 has groups of 32, and is not rotated");
    const size_t channel_bytes =
        padded_width / 8 * own.bits + (own.grouped ? padded_width / group * own.group_bytes : 0);
    const size_t panel_bytes = own.panel * channel_bytes,
                 padded_channels = static_cast<size_t>(panels) * own.panel;
    Weight weight = {&own, channels, width, padded_width, panels, group, rotated, panel_bytes};
    // The arena never gives memory back, and sparse weights are dense only until they are squeezed.
    weight.memory = sparse ? map_memory(panels * panel_bytes) : arena.allocate(panels * panel_bytes);
    weight.vectors = arena.allocate(3 * padded_channels * sizeof(float));
    weight.scales = reinterpret_cast<float*>(weight.vectors.get());
    weight.sums = reinterpret_cast<int32_t*>(weight.scales + padded_channels);
    weight.bias = weight.scales + 2 * padded_channels;
    weight.exact = exact ? arena.allocate(size_t{2} * channels * width) : nullptr;
    return weight;
  }

  bool owns(const Weight& weight) const {
    const std::string_view name = weight.format->name;
    return weight.format == isa.formats.find(name) || weight.format == isa.winograd_formats.find(name);
  }

  void require_ready(const Weight& weight) const {
    require(owns(weight), "the weight belongs to another instruction set");
    require(weight.format->name != "sparse_int8" || !weight.starts.empty(), "the weight is not yet squeezed");
  }

  // Packs row i of `piece` as channel channels[i], and returns whether it could pack them all. `stored` is
  // null, or has an entry for each of a row's `groups`.
  bool pack(Weight& weight, const Piece& piece, const std::vector<int>& channels, const ScaleAndZero* stored,
            size_t groups) {
    const int rows = static_cast<int>(channels.size());
    if (stored && weight.format->group_bytes)
      weight.has_zeros |= std::any_of(stored, stored + rows * groups,
                                      [](ScaleAndZero each) { return each.zero != kInt4Zero; });
    const size_t width = weight.padded_width, room = (pool.threads() + 1) * width;
    std::vector<float> floats(room);
    float* const scratch = reinterpret_cast<float*>(round_up<uintptr_t>(uintptr_t(&floats[0]), kApartBytes));
    std::atomic<bool> packed{true};
    pool.run(divide_up(rows, kTaskRows), [&](int task, int thread) {
      for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row)
        if (!isa.pack(weight, channels[row], piece, row, stored ? stored + row * groups : nullptr,
                      scratch + thread * width))
          packed = false;
    });
    return packed;
  }

  // As `pack`, from a checkpoint's own bytes: two values in each, the low one first, and the groups'
  // exponents.
  void pack_mxfp4(const Weight& weight, const uint8_t* pairs, const uint8_t* exponents,
                  const std::vector<int>& channels) {
    const int rows = static_cast<int>(channels.size()), panel = weight.format->panel;
    const size_t groups = weight.width / kMxGroup;
    pool.run(divide_up(rows, kTaskRows), [&](int task, int) {
      for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) {
        const int place = channels[row] % panel;
        char* to = weight.memory.get() + channels[row] / panel * weight.panel_bytes;
        weight.scales[channels[row]] = 0.5f;  // the kernel doubles the values
        for (size_t group = row * groups; group < (row + 1) * groups; ++group) {
          to[place] = exponents[group];
          to += panel;
          for (int at = 0; at < kMxGroup / 2; at += 4, to += 4 * panel) {
            uint32_t word;  // its eight values go from the order 01234567 to 04152637
            std::memcpy(&word, pairs + group * kMxGroup / 2 + at, 4);
            word = (word & 0xff0000ff) | (word & 0x0000ff00) << 8 | (word >> 8 & 0x0000ff00);
            word = (word & 0xf00ff00f) | (word & 0x00f000f0) << 4 | (word >> 4 & 0x00f000f0);
            std::memcpy(to + 4 * place, &word, 4);
          }
        }
      }
    });
  }

  // Takes the zeros out of a sparse weight whose channels are all packed.
  void squeeze(Weight& weight) {
    require(weight.format->name == "sparse_int8" && weight.starts.empty(),
            "the weight has nothing to squeeze");
    std::lock_guard<std::mutex> lock(busy);
    const auto dense = [&](int panel) { return weight.memory.get() + panel * weight.panel_bytes; };
    std::vector<size_t> starts(weight.panels + 1);
    pool.run(weight.panels, [&](int panel, int) {
      starts[panel + 1] = weight.panel_bytes / 8 * 9 - std::count(dense(panel), dense(panel + 1), 0);
    });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    const Memory memory = arena.allocate(starts.back() + 64);  // the last values are read as a whole vector
    pool.run(weight.panels, [&](int panel, int) {
      constexpr int kBlockBytes = kPageTokens * 32;
      char *to = memory.get() + starts[panel], block[kBlockBytes / 8 * 9];
      for (const char* from = dense(panel); from < dense(panel + 1); from += kBlockBytes) {
        char* kept = std::fill_n(block, kBlockBytes / 8, 0);
        for (int i = 0; i < kBlockBytes; ++i) {
          block[i / 8] |= (from[i] != 0) << i % 8;
          *kept = from[i] ^ kSparseZero;
          kept += from[i] != 0;
        }
        to = std::copy(block, kept, to);
      }
    });
    weight.memory = memory;
    weight.starts = std::move(starts);
  }

  // Operations per second of the format's multiply instruction, on all threads.
  double peak_operations(const std::string& name) {
    const auto burn = format(name).burn;
    require(burn, "this format has no multiply of its own");
    constexpr int kRounds = 200'000;
    const int tasks = 16 * pool.threads();
    return tasks * burn(kRounds) / best_seconds(tasks, [&](int, int) { burn(kRounds); });
  }

  // Bytes per second read from a buffer of `bytes`, on all threads, in the faster of two ways.
  double peak_bandwidth(size_t bytes) {
    const int tasks = 16 * pool.threads();
    const size_t share = bytes / tasks / 4096 * 4096;
    const Memory memory = map_memory(bytes);
    pool.run(tasks, [&](int task, int) { std::memset(memory.get() + task * share, 1, share); });
    const auto seconds = [&](bool in_streams) {
      return best_seconds(tasks,
                          [&](int task, int) { isa.read(memory.get() + task * share, share, in_streams); });
    };
    return tasks * share / std::min(seconds(false), seconds(true));
  }

 private:
  static constexpr int kTaskRows = 32;  // of packing

  template <class Work>
  double best_seconds(int tasks, const Work& work) {
    double best = INFINITY;
    for (int attempt = 0; attempt < 10; ++attempt) {
      const auto start = std::chrono::steady_clock::now();
      pool.run(tasks, work);
      best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
  }
};
