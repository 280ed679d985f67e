// One warpgroup's MMA on 16-bit floats, with its second operand in shared memory.
#pragma once
#include "sm90.cuh"

struct HalfWgmma {
  using Sum = float;
  using Fragment = float4;
  static constexpr int K = 16;  // the values that fill the 32 bytes which any MMA takes of each row

  static DEVICE void run(float (&d)[BLOCK_M / 2], const u32 (&a)[4], u64 b) { wgmma(d, a, b); }
};
