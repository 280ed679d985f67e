// A warp's share of the output: all BLOCK_M tokens of N_FRAGMENTS runs of 16 columns, 64 columns apart.
#pragma once
#include "components.cuh"
#include "fragment.cuh"

using Fragment = Mma::Fragment;

struct Accumulator {
  Mma::Sum values[N_FRAGMENTS][M_FRAGMENTS * 4];

  // The first part of K starts from what is to be added, whose loads then hide behind the first copy.
  DEVICE void start(const Epilogue& out, int token, int column, bool first_part) {
    UNROLL for (int n = 0; n < N_FRAGMENTS; n++) out.start(values[n], token, column + n * 64, first_part);
  }

  DEVICE Fragment get(int n, int m) const {
    const Mma::Sum* v = values[n] + m * 4;
    return {v[0], v[1], v[2], v[3]};
  }
  DEVICE void set(int n, int m, Fragment to) {
    Mma::Sum* v = values[n] + m * 4;
    v[0] = to.x, v[1] = to.y, v[2] = to.z, v[3] = to.w;
  }

  // Multiplies by factor(n, column), for a lane's two columns. It is never fused with the addition of the parts of K,
  // whose bits would then depend on where they are added.
  template <typename Factor>
  DEVICE void scale(Factor factor) {
    UNROLL for (int n = 0; n < N_FRAGMENTS; n++) {
      const float factors[2] = {factor(n, 0), factor(n, 1)};
      UNROLL for (int i = 0; i < M_FRAGMENTS * 4; i++) values[n][i] = __fmul_rn(values[n][i], factors[i / 2 % 2]);
    }
  }

  DEVICE void store(const Epilogue& out, int token, int column) const {
    UNROLL for (int m = 0; m < M_FRAGMENTS; m++) {
      UNROLL for (int n = 0; n < N_FRAGMENTS; n++) out.store(token + m * 8, column + n * 64, get(n, m));
    }
  }
};

DEVICE Fragment operator+(Fragment a, Fragment b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
