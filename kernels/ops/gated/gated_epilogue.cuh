// Stores activation(gate) * up, which is half as wide as the product.
//
// With PAIRED_TILES (tile_pairs.cuh), a warp's 16 columns are 8 of the gate in its low lanes, and the same 8 of up in
// its high lanes. Otherwise the weights are interleaved, and a lane's two columns are a gate and its up.
#pragma once
#include "bias_epilogue.cuh"

DEVICE float gated(float gate, float up) {
  constexpr float OAI_LIMIT = 7, OAI_ALPHA = 1.702f;
  const auto at_most = [](float v) { return v > OAI_LIMIT ? OAI_LIMIT : v; };  // min would hide a NaN.
  if (SWIGLU_OAI) gate = at_most(gate), up = 1 - at_most(-at_most(up));
  return __fdividef(gate, 1 + __expf(-(SWIGLU_OAI ? OAI_ALPHA : 1) * gate)) * up;
}

template <int COLUMN_GAP>
struct GatedEpilogue : BiasEpilogue<COLUMN_GAP> {
  static_assert(COLUMN_GAP == 1);
  using Base = BiasEpilogue<COLUMN_GAP>;
  using Base::m;
  using Base::n;
  using Base::values;

  DEVICE void start(float (&sums)[M_FRAGMENTS * 4], int token, int column, bool first_part) const {
    if (PAIRED_TILES) column = column / 2 + lane_id() / 16 * (n / 2 - 8);
    Base::start(sums, token, column, first_part);
  }

  // Every lane of the warp calls this.
  DEVICE void store(int token, int column, float4 sums) const {
    const int width = n / 2;
    // The low lanes finish the first of two tokens, and the high lanes the second.
    const bool is_high = PAIRED_TILES && lane_id() >= 16;
    column = column / 2 + (PAIRED_TILES ? lane_id() % 16 / 4 * 2 : lane_id() / 4);
    const int row = token + lane_id() % 4 * 2 + is_high, rows_left = column < width ? m - row : 0;
    u16* target = values + (u64)row * width + column;
    if (PAIRED_TILES) {
      const float left = __shfl_xor_sync(ALL_LANES, is_high ? sums.x : sums.y, 16);
      const float right = __shfl_xor_sync(ALL_LANES, is_high ? sums.z : sums.w, 16);
      const u32 pair = round_to_pair(gated(is_high ? left : sums.x, is_high ? sums.y : left),
                                     gated(is_high ? right : sums.z, is_high ? sums.w : right));
      store_if(rows_left > 0, (u32*)target, pair);
    } else {
      const u32 pair = round_to_pair(gated(sums.x, sums.z), gated(sums.y, sums.w));
      store_if(rows_left > 0, target, (u16)pair);
      store_if(rows_left > 1, target + width, (u16)(pair >> 16));
    }
  }
};
