// Signed nibbles times signed nibbles, exact in int32.
//
// Hopper has no 4-bit MMA, so each operand feeds two 8-bit ones. A nibble in the top of a byte reads as 16 times its
// value, sign included, so the sums are 256 times too large until the epilogue.
#pragma once
#include "fragment.cuh"
#include "sm80.cuh"

struct NibbleMma {
  using Sum = int;
  using Fragment = int4;
  static constexpr int K = 64, EXCESS_BITS = 8;
  static constexpr u32 HIGH_NIBBLES = 0xf0f0f0f0;

  static DEVICE void run(int* d, const u32 (&a)[4], const u32* b) {
    UNROLL for (int shift = 0; shift <= 4; shift += 4) {
      const auto widened = [&](u32 word) { return word << shift & HIGH_NIBBLES; };
      mma_bytes(d, {widened(a[0]), widened(a[1]), widened(a[2]), widened(a[3])}, {widened(b[0]), widened(b[1])});
    }
  }
};

template <int COLUMN_GAP>
struct NibbleEpilogue {
  int* values;  // [m, n]
  int m, n;

  DEVICE void start(int (&sums)[M_FRAGMENTS * 4], int token, int column, bool first_part) const {
    UNROLL for (int i = 0; i < M_FRAGMENTS * 4; i++) sums[i] = 0;
  }

  DEVICE void store(int token, int column, int4 fragment) const {
    const int sums[4] = {fragment.x, fragment.y, fragment.z, fragment.w};
    UNROLL for (int i = 0; i < 4; i++) {
      const int row = token + lane_id() % 4 * 2 + i % 2,
                own = column + lane_id() / 4 * COLUMN_STEP<COLUMN_GAP> + i / 2 * COLUMN_GAP;
      if (row < m && own < n) values[(u64)row * n + own] = sums[i] >> NibbleMma::EXCESS_BITS;
    }
  }
};
