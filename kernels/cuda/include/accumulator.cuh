// A warp's share of the output: STRIPS strips of 16 columns, 64 columns apart. patch.cuh draws a lane's share.
#pragma once
#include "operation.cuh"

struct Accumulator {
  Sum strips[STRIPS][PATCHES * 4];

  // The first part of K starts from what is to be added, whose loads then hide behind the first copy.
  DEVICE void start(const Output& out, int token, int column, bool first_part) {
    UNROLL for (int s = 0; s < STRIPS; s++) out.start(strips[s], token, column + s * 64, first_part);
  }

  DEVICE Patch get(int strip, int patch) const {
    const Sum* v = strips[strip] + patch * 4;
    return {v[0], v[1], v[2], v[3]};
  }
  DEVICE void set(int strip, int patch, Patch to) {
    Sum* v = strips[strip] + patch * 4;
    v[0] = to.x, v[1] = to.y, v[2] = to.z, v[3] = to.w;
  }

  DEVICE void store(const Output& out, int token, int column) const {
    UNROLL for (int p = 0; p < PATCHES; p++) {
      UNROLL for (int s = 0; s < STRIPS; s++) out.store(token + p * 8, column + s * 64, get(s, p));
    }
  }
};

DEVICE Patch operator+(Patch a, Patch b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
