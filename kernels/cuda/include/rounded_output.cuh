// Sums in fp32 that start from a bias, and are rounded to 16 bits.
#pragma once
#include "patch.cuh"

using Sum = float;
using Patch = float4;

struct RoundedOutput {
  u16* values;      // [m, n]
  const u16* bias;  // [n], or null
  int m, n;

  DEVICE void start(Sum (&strip)[PATCHES * 4], int token, int column, bool first_part) const {
    column += lane_id() / 4 * COLUMN_STEP;
    float left = 0, right = 0;
    if (first_part && bias) {
      left = widen(__ldg(bias + min(column, n - 1)));
      right = widen(__ldg(bias + min(column + COLUMN_GAP, n - 1)));
    }
    UNROLL for (int i = 0; i < PATCHES * 4; i++) strip[i] = i % 4 < 2 ? left : right;
  }

  // Stores the warp's patches whose corner is (token, column).
  DEVICE void store(int token, int column, Patch patch) const { store_strided(token, column, patch, n); }

  template <typename Stride>
  DEVICE void store_strided(int token, int column, Patch patch, const Stride& stride) const {
    token += lane_id() % 4 * 2;
    column += lane_id() / 4 * COLUMN_STEP;
    u16* target = values + (u64)token * stride + column;
    store_pair(target, column, token < m, round_to_pair(patch.x, patch.z));
    store_pair(target + stride, column, token + 1 < m, round_to_pair(patch.y, patch.w));
  }

 private:
  DEVICE void store_pair(u16* target, int column, bool wanted, u32 pair) const {
    if (EVEN_N && COLUMN_GAP == 1) {
      if (wanted && column < n) *(u32*)target = pair;
    } else {
      if (wanted && column < n) target[0] = pair;
      if (wanted && column + COLUMN_GAP < n) target[COLUMN_GAP] = pair >> 16;
    }
  }
};
