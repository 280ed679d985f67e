// Sums in fp32 that start from a bias, and are rounded to 16 bits.
#pragma once
#include "fragment.cuh"

template <int COLUMN_GAP>
struct BiasEpilogue {
  u16* values;      // [m, n]
  const u16* bias;  // [n], or null
  int m, n;

  // Sets a lane's sums for the 16 columns from `column`. Of the parts of K, only the first adds the bias.
  DEVICE void start(float (&sums)[M_FRAGMENTS * 4], int token, int column, bool first_part) const {
    column += lane_id() / 4 * COLUMN_STEP<COLUMN_GAP>;
    float left = 0, right = 0;
    if (first_part && bias) {
      left = widen(__ldg(bias + min(column, n - 1)));
      right = widen(__ldg(bias + min(column + COLUMN_GAP, n - 1)));
    }
    UNROLL for (int i = 0; i < M_FRAGMENTS * 4; i++) sums[i] = i % 4 < 2 ? left : right;
  }

  // Takes the warp's fragments whose corner is (token, column), summed over all of K.
  DEVICE void store(int token, int column, float4 sums) const { store_strided(token, column, sums, n); }

  template <typename Stride>
  DEVICE void store_strided(int token, int column, float4 sums, const Stride& stride) const {
    token += lane_id() % 4 * 2;
    column += lane_id() / 4 * COLUMN_STEP<COLUMN_GAP>;
    u16* target = values + (u64)token * stride + column;
    store_pair(target, column, token < m, round_to_pair(sums.x, sums.z));
    store_pair(target + stride, column, token + 1 < m, round_to_pair(sums.y, sums.w));
  }

 protected:
  DEVICE void store_pair(u16* target, int column, bool wanted, u32 pair) const {
    if (EVEN_N && COLUMN_GAP == 1) {
      if (wanted && column < n) *(u32*)target = pair;
    } else {
      if (wanted && column < n) target[0] = pair;
      if (wanted && column + COLUMN_GAP < n) target[COLUMN_GAP] = pair >> 16;
    }
  }
};
