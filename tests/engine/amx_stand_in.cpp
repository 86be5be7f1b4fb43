// Takes the place of isa/x86/amx.cpp and of the other x86 files, on any processor. The kernels are the real
// ones. The tiles are arrays, and whatever would fault on the hardware aborts. AMX_FAULT plants a fault.
#include <cstdio>
#include <cstdlib>

#include "kernels.h"

namespace {
bool planted(const char* fault) {
  const char* found = std::getenv("AMX_FAULT");
  return found && !std::strcmp(found, fault);
}

void rule(bool holds, const char* text) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", text);
  std::abort();
}

bool permitted = false;
bool may_use_tiles() { return permitted = !planted("refusal"); }

struct Unit {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
  char tiles[8][16][64];
};
thread_local Unit unit;

void _tile_storeconfig(void* to) { std::memcpy(to, &unit, 64); }

void _tile_loadconfig(const void* from) {
  unit = {};
  std::memcpy(&unit, from, 64);
  rule(unit.palette == 1 && !unit.start_row, "the palette is 1");
  for (uint8_t byte : unit.reserved) rule(!byte, "reserved bytes are zero");
  for (int tile = 0; tile < 16; ++tile) {
    rule(unit.bytes[tile] <= (tile < 8 ? 64 : 0) && unit.rows[tile] <= 16,
         "8 tiles of at most 16 x 64 bytes");
    rule(!unit.bytes[tile] == !unit.rows[tile], "a tile has both rows and bytes, or neither");
  }
}

void use(int tile) {
  rule(permitted, "the process has permission");
  rule(unit.palette && tile < 8 && unit.rows[tile] && unit.bytes[tile] % 4 == 0,
       "this thread has shaped the tile");
}

void _tile_zero(int tile) {
  use(tile);
  std::memset(unit.tiles[tile], 0, sizeof unit.tiles[tile]);
}

void _tile_loadd(int tile, const void* from, size_t stride) {
  _tile_zero(tile);
  for (int row = 0; row < unit.rows[tile]; ++row)
    std::memcpy(unit.tiles[tile][row], static_cast<const char*>(from) + row * stride, unit.bytes[tile]);
}

void _tile_stored(int tile, void* to, size_t stride) {
  use(tile);
  for (int row = 0; row < unit.rows[tile]; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, unit.tiles[tile][row], unit.bytes[tile]);
}

// Returns the words in a row of `a`.
int check_product(int c, int a, int b) {
  use(c), use(a), use(b);
  rule(c != a && c != b && a != b, "a product's tiles differ");
  rule(unit.rows[c] == unit.rows[a] && unit.bytes[c] == unit.bytes[b] && unit.bytes[a] == 4 * unit.rows[b],
       "a product's shapes fit");
  return unit.rows[b];
}

constexpr int kLanes = 16;
#include "isa/vector.inl"

template <class Byte>
INLINE Ints byte_of(Words words, int place) {
  const Words top = words << (24 - 8 * place);
  return std::is_signed_v<Byte> ? (Ints)top >> 24 : (Ints)(top >> 24);
}

template <class A, class B>
__attribute__((noinline, no_sanitize("address", "undefined"))) Ints add_bytes(Ints sum, Words a, Words b) {
  for (int place = 0; place < 4; ++place) sum += byte_of<A>(a, place) * byte_of<B>(b, place);
  return sum;
}

template <class A, class B>
void multiply_bytes(int c, int a, int b) {
  static const int error = planted(std::is_signed_v<A> ? "grouped product" : "product");
  for (int row = 0, words = check_product(c, a, b); row < unit.rows[c]; ++row) {
    Ints sum = load<Ints>(unit.tiles[c][row]) + (row == 15 ? error : 0);
    for (int word = 0; word < words; ++word)
      sum = add_bytes<A, B>(sum, load<uint32_t>(unit.tiles[a][row] + 4 * word) - Words{},
                            load<Words>(unit.tiles[b][word]));
    store(unit.tiles[c][row], sum);
  }
}

void _tile_dpbusd(int c, int a, int b) { multiply_bytes<uint8_t, int8_t>(c, a, b); }
void _tile_dpbsud(int c, int a, int b) { multiply_bytes<int8_t, uint8_t>(c, a, b); }

// The even and the odd products are summed apart, and then added to the total.
void _tile_dpbf16ps(int c, int a, int b) {
  for (int row = 0, words = check_product(c, a, b); row < unit.rows[c]; ++row) {
    Floats even = {}, odd = {};
    for (int word = 0; word < words; ++word) {
      const Words x = load<uint32_t>(unit.tiles[a][row] + 4 * word) - Words{},
                  y = load<Words>(unit.tiles[b][word]);
      even += (Floats)(x << 16) * (Floats)(y << 16);
      odd += (Floats)(x & 0xffff0000) * (Floats)(y & 0xffff0000);
    }
    store(unit.tiles[c][row], load<Floats>(unit.tiles[c][row]) + (even + odd));
  }
}

// In place of AVX-512 and VNNI.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
INLINE bool any_at_least(Floats values, float bound) {
  return sum_lanes(values >= bound ? splat(1) : splat(0));
}
INLINE Floats rough_reciprocal(Floats values) { return 1 / values; }
INLINE Words look_up(const int8_t (&table)[16], Words bytes) {
  int8_t found[sizeof bytes];
  store(found, bytes);
  for (int8_t& each : found) each = table[each];
  return load<Words>(found);
}
INLINE Words widen_bytes(const char* from) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Words);
}
#include "isa/exponent_bits.inl"

template <class Narrow>
INLINE void put_low(void* to, Words words) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<Narrow*>(to)[lane] = words[lane];
}
INLINE void put_bytes(void* to, Floats values) { put_low<char>(to, (Words)(values + kRounder)); }
INLINE void put_bfloat16(void* to, Floats values) { put_low<uint16_t>(to, round_to_bfloat16(values) >> 16); }

using Float32 = Widened<1, 3>;

namespace vnni {
template <class Input, class Stored>
struct Bytes {
  static constexpr int kPerWord = 4, kRows = 3, kOffset = std::is_signed_v<Input> ? 0 : 128;
  using Value = Input;
  using Sum = Ints;
  static INLINE void put(Value* to, Floats values) {
    put_low<Value>(to, (Words)(values + (kRounder + kOffset)));
  }
  static INLINE Floats total(Sum sum, Ints weight_sums) {
    return __builtin_convertvector((Ints)((Words)sum - (Words)weight_sums * kOffset), Floats);
  }
  static INLINE Words widen(Words words, int) { return words; }
  static INLINE Sum accumulate(Sum sum, Words inputs, Words weights) {
    return add_bytes<Input, Stored>(sum, inputs, weights);
  }
  static Words expand(uint64_t mask, Words kept) {
    uint8_t all[64];
    const auto* next = reinterpret_cast<const uint8_t*>(&kept);
    for (int i = 0; i < 64; ++i) all[i] = mask >> i & 1 ? *next++ : kSparseZero;
    return load<Words>(all);
  }
};
using Int8 = Bytes<uint8_t, int8_t>;
using Unsigned = Bytes<int8_t, uint8_t>;
}  // namespace vnni

#include "isa/x86/amx.inl"

constexpr Isa kAbsent = {"absent", [] { return false; }};
}  // namespace

const char* amx_obstacle() { return obstacle(); }
const Isa kAmx = ISA_TABLE("amx", [] { return !obstacle(); });
const Isa kAvx512 = kAbsent, kAvx512Vnni = kAbsent, kAvx512Bw = kAbsent, kAvx2 = kAbsent;
