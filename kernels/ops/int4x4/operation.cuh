// One product of two matrices of signed nibbles, exact in int32.
//
// The main loop moves both as if they held 16-bit values. Hopper has no 4-bit MMA, so each operand feeds two 8-bit
// ones. A nibble in the top of a byte reads as 16 times its value, sign included, so the sums are 256 times too large.
#pragma once
#include "plain.cuh"
#include "patch.cuh"

using Sum = int;
using Patch = int4;

constexpr u32 HIGH_NIBBLES = 0xf0f0f0f0;
constexpr int EXCESS_BITS = 8;

DEVICE void multiply_add(int* d, const u32 (&a)[4], const u32* b) {
  UNROLL for (int shift = 0; shift <= 4; shift += 4) {
    const auto widened = [&](u32 word) { return word << shift & HIGH_NIBBLES; };
    mma_bytes(d, {widened(a[0]), widened(a[1]), widened(a[2]), widened(a[3])}, {widened(b[0]), widened(b[1])});
  }
}

struct Output {
  int* values;  // [m, n]
  int m, n;

  DEVICE void start(Sum (&strip)[PATCHES * 4], int token, int column, bool first_part) const {
    UNROLL for (int i = 0; i < PATCHES * 4; i++) strip[i] = 0;
  }

  DEVICE void store(int token, int column, Patch patch) const {
    const Sum sums[4] = {patch.x, patch.y, patch.z, patch.w};
    UNROLL for (int i = 0; i < 4; i++) {
      const int row = token + lane_id() % 4 * 2 + i % 2,
                own = column + lane_id() / 4 * COLUMN_STEP + i / 2 * COLUMN_GAP;
      if (row < m && own < n) values[(u64)row * n + own] = sums[i] >> EXCESS_BITS;
    }
  }
};

#include "single.cuh"
