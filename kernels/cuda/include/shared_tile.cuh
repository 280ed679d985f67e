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

// ROWS rows by DEPTH values of K. The matrix's lines are its rows, or, if TRANSPOSED, one for each value of K.
template <int ROWS, int DEPTH, bool TRANSPOSED>
struct SharedTile {
  static constexpr int LINES = TRANSPOSED ? DEPTH : ROWS, CHUNKS = (TRANSPOSED ? ROWS : DEPTH) / CHUNK_VALUES;
  static constexpr int BYTES = LINES * CHUNKS * CHUNK_BYTES;
  static_assert(THREADS % CHUNKS == 0, "a thread must keep its place in the line");

  u32 memory;

  // Every thread helps. Whatever lies outside the matrix arrives as zeros, and its address is not read.
  DEVICE void fill(const Matrix& from, int row, int k) const {
    constexpr int LINES_AT_ONCE = THREADS / CHUNKS;
    const u32 chunk = threadIdx.x % CHUNKS, own = threadIdx.x / CHUNKS;
    const int first = (TRANSPOSED ? k : row) + own, lines_left = from.lines - first;
    const i64 offset = (i64)(TRANSPOSED ? row : k) * 2 + chunk * CHUNK_BYTES;
    const int bytes = max(0ll, min((i64)CHUNK_BYTES, from.line_bytes - offset));
    const char* source = from.values + first * from.stride + offset;
    UNROLL for (int line = 0; line < LINES; line += LINES_AT_ONCE, source += LINES_AT_ONCE * from.stride) {
      if (line + LINES_AT_ONCE <= LINES || line + own < LINES)
        copy_async_padded(at(line + own, chunk), source, line < lines_left ? bytes : 0);
    }
  }

  // Four 8x8 matrices. Lanes 8i to 8i + 7 give the place of matrix i, counted in eights.
  DEVICE void load(u32 row, u32 k, u32 (&v)[4]) const {
    const u32 line = (TRANSPOSED ? k : row) * 8, own = at(lane_id() % 8, TRANSPOSED ? row : k);
    if (TRANSPOSED)
      load_transposed_matrices(own + line * CHUNKS * CHUNK_BYTES, v);
    else
      load_matrices(own + line * CHUNKS * CHUNK_BYTES, v);
  }

  // The swizzle spreads the eight lines of an ldmatrix over all the banks, and repeats every eight lines.
  DEVICE u32 at(u32 line, u32 chunk) const {
    const u32 swizzle = CHUNKS >= 8 ? line % 8 : line % 8 * CHUNKS / 8;
    return memory + (line * CHUNKS + (chunk ^ swizzle)) * CHUNK_BYTES;
  }
};
