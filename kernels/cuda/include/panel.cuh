// Moves a piece of a plain matrix into shared memory, and from there into MMA operands.
#pragma once
#include "sm80.cuh"

constexpr int CHUNK_BYTES = 16, CHUNK_VALUES = 8;  // A value is 16 bits.

// Contiguous lines that each start on 16 bytes.
struct Matrix {
  const char* values;
  i64 stride, line_bytes;
  int lines;
};

// Calls `copy` on this thread's share of COUNT chunks.
template <int COUNT, typename Copy>
DEVICE void share_chunks(Copy copy) {
  UNROLL for (int base = 0; base < COUNT; base += THREADS) {
    if (base + THREADS <= COUNT || base + threadIdx.x < COUNT) copy(base + threadIdx.x);
  }
}

// ROWS rows by DEPTH values of K. The matrix's lines are its rows, or, if TRANSPOSED, one for each value of K.
template <int ROWS, int DEPTH, bool TRANSPOSED>
struct Panel {
  static constexpr int LINES = TRANSPOSED ? DEPTH : ROWS, CHUNKS = (TRANSPOSED ? ROWS : DEPTH) / CHUNK_VALUES;
  static constexpr int BYTES = LINES * CHUNKS * CHUNK_BYTES;
  static_assert(THREADS % CHUNKS == 0, "a thread must keep its place in the line");

  u32 memory;

  // Every thread helps. Whatever lies outside the matrix arrives as zeros.
  DEVICE void fill(const Matrix& from, int row, int k) const {
    const u32 chunk = threadIdx.x % CHUNKS;
    const i64 offset = (i64)(TRANSPOSED ? row : k) * 2 + chunk * CHUNK_BYTES;
    const int bytes = max(0ll, min((i64)CHUNK_BYTES, from.line_bytes - offset));
    const char* start = from.values + (bytes ? offset : 0);
    share_chunks<LINES * CHUNKS>([&](u32 i) {
      const int line = (TRANSPOSED ? k : row) + i / CHUNKS;
      const char* source = start + min(line, from.lines - 1) * from.stride;
      copy_async_padded(at(i / CHUNKS, chunk), source, line < from.lines ? bytes : 0);
    });
  }

  // Four 8x8 matrices. Lanes 8i to 8i + 7 give the place of matrix i, counted in eights.
  DEVICE void load(u32 row, u32 k, u32 (&v)[4]) const {
    const u32 line = (TRANSPOSED ? k : row) * 8, own = at(lane_id() % 8, TRANSPOSED ? row : k);
    if (TRANSPOSED)
      load_transposed_matrices(own + line * CHUNKS * CHUNK_BYTES, v);
    else
      load_matrices(own + line * CHUNKS * CHUNK_BYTES, v);
  }

 private:
  // The swizzle spreads the eight lines of an ldmatrix over all the banks, and repeats every eight lines.
  DEVICE u32 at(u32 line, u32 chunk) const {
    const u32 swizzle = CHUNKS >= 8 ? line % 8 : line % 8 * CHUNKS / 8;
    return memory + (line * CHUNKS + (chunk ^ swizzle)) * CHUNK_BYTES;
  }
};
