// A warp's share of the output, and how it reaches memory.
//
// The weights are the MMA's first operand, so its rows are output columns and its columns are tokens. A warp owns
// STRIPS strips of 16 output columns, 64 columns apart. For every 8 tokens of a strip, a lane holds one 2x2 patch:
//
//                          column 2 * (lane / 4)    the next column
//   token 2 * (lane % 4)            x                      z
//   the next token                  y                      w
//
// Eight lanes thus fill a 32-byte sector of the output, and no transpose through shared memory is needed.
#pragma once
#include "ptx.cuh"

constexpr int PATCHES = BLOCK_M / 8;  // in a strip, for each lane

struct Output {
  u16* values;      // [m, n], contiguous
  const u16* bias;  // [n], or null
  int m, n;

  // Rounds and stores the warp's patches whose corner is (token, column).
  DEVICE void store(int token, int column, float4 patch) const {
    token += lane_id() % 4 * 2;
    column += lane_id() / 4 * 2;
    u16* target = values + (u64)token * n + column;
    store_pair(target, column, token < m, round_to_pair(patch.x, patch.z));
    store_pair(target + n, column, token + 1 < m, round_to_pair(patch.y, patch.w));
  }

 private:
  DEVICE void store_pair(u16* target, int column, bool wanted, u32 pair) const {
    if (EVEN_N) {
      if (wanted && column < n) *(u32*)target = pair;
    } else {
      if (wanted && column < n) target[0] = pair;
      if (wanted && column + 1 < n) target[1] = pair >> 16;
    }
  }
};

struct Accumulator {
  float strips[STRIPS][PATCHES * 4];

  // The first part of K starts from the bias, whose load then hides behind the first copy.
  DEVICE void start(const Output& out, int column, bool first_part) {
    UNROLL for (int s = 0; s < STRIPS; s++) {
      const int own = column + s * 64 + lane_id() / 4 * 2;
      float left = 0, right = 0;
      if (first_part && out.bias) {
        left = widen(__ldg(out.bias + min(own, out.n - 1)));
        right = widen(__ldg(out.bias + min(own + 1, out.n - 1)));
      }
      UNROLL for (int p = 0; p < PATCHES; p++) set(s, p, {left, left, right, right});
    }
  }

  DEVICE float4 get(int strip, int patch) const {
    const float* v = strips[strip] + patch * 4;
    return {v[0], v[1], v[2], v[3]};
  }
  DEVICE void set(int strip, int patch, float4 to) {
    float* v = strips[strip] + patch * 4;
    v[0] = to.x, v[1] = to.y, v[2] = to.z, v[3] = to.w;
  }

  DEVICE void store(const Output& out, int token, int column) const {
    UNROLL for (int p = 0; p < PATCHES; p++) {
      UNROLL for (int s = 0; s < STRIPS; s++) out.store(token + p * 8, column + s * 64, get(s, p));
    }
  }
};

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
