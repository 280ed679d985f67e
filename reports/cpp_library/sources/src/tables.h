// What the exporter wrote into tables.cpp, and how it is looked up.
#pragma once
#include <atomic>
#include <cstring>

#include "gemmtune.h"
#include "scheduler.h"

namespace gemmtune::detail {

constexpr gemmtune_status OK = {GEMMTUNE_OK, "ok"};
constexpr int MAX_DEVICES = 64;

template <typename T>
struct Span {
  const T* first;
  size_t size;

  template <size_t SIZE>
  constexpr Span(const T (&items)[SIZE]) : first(items), size(SIZE) {}
  const T* begin() const { return first; }
  const T* end() const { return first + size; }
};

struct Matrix {
  const void* values;
  Int stride, line_bytes, lines;
};

// A call, by the names that a LaunchSpec gives the members of a kernel's argument.
struct Call {
  Matrix x;
  const void* scratch;
  struct {
    const void* values;
    Int n_tiles, k_tiles;
  } w;
  struct {
    const void *values, *bias;
    Int m, n;
  } out;
  Int k;
};

struct Argument {
  alignas(64) unsigned char bytes[MAX_ARGUMENT_BYTES] = {};
  struct {
    const Matrix* matrix = nullptr;
    int offset = 0, box_rows = 0;
  } tensor_map;  // Only the driver can encode it.

  template <typename T, typename Value>
  void put(int offset, Value value) {
    const T own = static_cast<T>(value);
    std::memcpy(bytes + offset, &own, sizeof own);
  }
};

struct Kernel {
  const char *instance, *entry, *cubin;
  int threads, shared_bytes, block_m;
  Grid (*prepare)(const Call& call, Int kbatch, Argument& argument);

  // Set as it is loaded.
  std::atomic<void*> handle{};
  std::atomic<unsigned char> max_cluster[MAX_DEVICES]{};  // 0 until it is loaded on that device
};

struct Row {
  Int m_max;
  Kernel* kernel;
  int kbatch;
};

struct Shape {
  Int n, k;  // for the fallback, the largest that these rows serve
  Span<Row> rows;
};

// A packed tile holds its codes, then its scales as [groups][TILE_N], and then any zero points likewise.
// FP4 has its scales as [TILE_N / 2][groups][2], and a float for each row after each row of tiles.
struct Layout {
  int bits, scale_bytes, groups, tile_bytes, row_scale_bytes;
  uint32_t scale_magnitude, max_scale;                   // a mask of a scale's bits, and the most that they may be
  uint16_t row_offsets[TILE_N], column_offsets[TILE_K];  // The sum of the two is a code's place in its tile.

  int code_bytes() const { return TILE_N * TILE_K * bits / 8; }
  size_t bytes(Int n, Int k) const {
    return ceil_div(n, TILE_N) * (ceil_div(k, TILE_K) * tile_bytes + row_scale_bytes);
  }

  // Into a tile that was zeroed, from a byte for each code.
  void put_codes(uint8_t* tile, Int row, Int column, const uint8_t* codes, Int count) const {
    for (Int i = 0; i < count; i++) {
      const int bit = (row_offsets[row] + column_offsets[column + i]) * bits;
      tile[bit / 8] |= codes[i] << bit % 8;
    }
  }
};

// What both packers refuse.
gemmtune_status check_buffers(const Layout& layout, const void* codes, const void* scales, Int n, Int k,
                              const void* packed, size_t packed_bytes);

// One weight format with its dtype, group size and zero points.
struct Variant {
  gemmtune_format format;
  int row_group_sizes;  // A row of one of these sizes, which are bits, counts as a group of that size.
  Layout layout;
  Span<Shape> tuned;         // in ascending order
  Span<Shape> fallbacks[2];  // for even N and for odd N
};

extern const Span<Variant> variants;
extern const Span<Kernel*> kernels;
extern const int capability;
extern const gemmtune_status WRONG_DEVICE, FORMAT_NOT_EXPORTED, SIZE_OUT_OF_RANGE;

struct Entry {
  gemmtune_status status;
  const Variant* variant = nullptr;
  const Shape* shape = nullptr;
  bool is_tuned = false;

  const Row& row(Int m) const;
};

// Also checks the sizes.
Entry find_entry(const gemmtune_format& format, Int m, Int n, Int k);

}  // namespace gemmtune::detail
