// Adds up each token's TOP_K rows in fp32. The order is the router's, so it is the same in any batch.
#include "ptx.cuh"

// A thread's share of a row.
struct alignas(VALUES * 2) Chunk {
  u16 values[VALUES];
};

struct Arguments {
  const Chunk* rows;
  Chunk* out;
  int row_chunks, row_blocks;
};

extern "C" __global__ void __launch_bounds__(THREADS) gemmtune_sum_slots(const __grid_constant__ Arguments args) {
  const i64 token = blockIdx.x / args.row_blocks;
  const int chunk = blockIdx.x % args.row_blocks * THREADS + threadIdx.x;
  if (chunk >= args.row_chunks) return;
  float sums[VALUES] = {};
  UNROLL for (int pick = 0; pick < TOP_K; pick++) {
    const Chunk row = args.rows[(token * TOP_K + pick) * args.row_chunks + chunk];
    UNROLL for (int i = 0; i < VALUES; i++) sums[i] += widen(row.values[i]);
  }
  Chunk total;
  UNROLL for (int i = 0; i < VALUES; i++) total.values[i] = round_to_pair(sums[i], 0);
  args.out[token * args.row_chunks + chunk] = total;
}
