// One warp's MMA on 16-bit floats.
#pragma once
#include "sm80.cuh"

struct HalfMma {
  using Sum = float;
  using Fragment = float4;
  static constexpr int K = 16;  // the values that fill the 32 bytes which any MMA takes of each row

  static DEVICE void run(float* d, const u32 (&a)[4], const u32* b) { mma_halves(d, a, b); }
};
