// An output with a row stride, whose sums also start from a residual.
#pragma once
#include "bias_epilogue.cuh"

template <int COLUMN_GAP>
struct ResidualEpilogue : BiasEpilogue<COLUMN_GAP> {
  using Base = BiasEpilogue<COLUMN_GAP>;
  using Base::m;
  using Base::n;

  const u16* residual;  // [m, n], or null
  i64 stride, residual_stride;

  DEVICE void start(float (&sums)[M_FRAGMENTS * 4], int token, int column, bool first_part) const {
    Base::start(sums, token, column, first_part);
    token += lane_id() % 4 * 2;
    column += lane_id() / 4 * COLUMN_STEP<COLUMN_GAP>;
    const u16* corner = residual + token * residual_stride + column;
    UNROLL for (int i = 0; i < M_FRAGMENTS * 4; i++) {
      const int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * COLUMN_GAP;
      const bool wanted = first_part && residual && token + down < m && column + across < n;
      sums[i] += widen(wanted ? corner[down * residual_stride + across] : 0);  // A branch would serialise wgmma.
    }
  }

  DEVICE void store(int token, int column, float4 sums) const { Base::store_strided(token, column, sums, stride); }
};
