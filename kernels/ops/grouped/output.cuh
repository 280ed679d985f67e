// An output with a row stride, whose sums also start from a residual.
#pragma once
#include "rounded_output.cuh"

struct Output : RoundedOutput {
  const u16* residual;  // [m, n], or null
  i64 stride, residual_stride;

  DEVICE void start(Sum (&strip)[PATCHES * 4], int token, int column, bool first_part) const {
    RoundedOutput::start(strip, token, column, first_part);
    token += lane_id() % 4 * 2;
    column += lane_id() / 4 * COLUMN_STEP;
    const u16* corner = residual + token * residual_stride + column;
    UNROLL for (int i = 0; i < PATCHES * 4; i++) {
      const int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * COLUMN_GAP;
      const bool wanted = first_part && residual && token + down < m && column + across < n;
      strip[i] += widen(wanted ? corner[down * residual_stride + across] : 0);  // A branch would serialise wgmma.
    }
  }

  DEVICE void store(int token, int column, Patch patch) const { store_strided(token, column, patch, stride); }
};
