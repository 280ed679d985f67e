// Multiplies each row by its router's weight, and stores it at its slot.
#pragma once
#include "bias_epilogue.cuh"

template <int COLUMN_GAP>
struct ScatterEpilogue : BiasEpilogue<COLUMN_GAP> {
  using Base = BiasEpilogue<COLUMN_GAP>;

  const int* slots;      // [m]
  const float* weights;  // [m]

  DEVICE void store(int token, int column, float4 sums) const {
    token += lane_id() % 4 * 2;
    column += lane_id() / 4 * COLUMN_STEP<COLUMN_GAP>;
    store_row(token, column, sums.x, sums.z);
    store_row(token + 1, column, sums.y, sums.w);
  }

 private:
  DEVICE void store_row(int row, int column, float left, float right) const {
    const bool exists = row < Base::m;  // Without a branch, the loads of all the fragments are in flight together.
    const u32 slot = exists ? __ldg(slots + row) : 0;
    const float weight = exists ? __ldg(weights + row) : 0;
    u16* target = Base::values + (u64)slot * (u32)Base::n + column;
    Base::store_pair(target, column, exists, round_to_pair(left * weight, right * weight));
  }
};
