// One warpgroup's chain of MMAs on 16-bit floats, with their second operand in shared memory.
#pragma once
#include "gathered_rows.cuh"
#include "sm90.cuh"

class HalfWgmma {
  float (&sums)[N_FRAGMENTS][BLOCK_M / 2];

 public:
  using Activations = TensorMap;
  using Gathered = GatheredRows;
  using Sum = float;
  using Fragment = float4;
  static constexpr int K = 16;     // the values that fill the 32 bytes which any MMA takes of each row
  static constexpr int BATCH = 2;  // MMAs for each weight tile between two commits

  // The sums are those of the rows of `x` from `token` on.
  template <typename Rows>
  DEVICE HalfWgmma(float (&sums)[N_FRAGMENTS][BLOCK_M / 2], const Rows& x, int token) : sums(sums) {
    pin(sums);
  }

  // Comes before each batch. `mma` counts within the decoders' tiles.
  template <typename Decoder>
  DEVICE void prepare(const Decoder (&decoders)[N_FRAGMENTS], int mma) {}
  DEVICE void run(int fragment, int mma, const u32 (&a)[4], u64 b) { wgmma(sums[fragment], a, b); }

  template <typename Rows>
  DEVICE void finish(const Rows& x, int token) {
    wgmma_wait<0>();
    pin(sums);
  }
};
