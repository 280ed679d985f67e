// Split-K inside a thread-block cluster, which cluster_sum.cuh adds up with no scratch and no second launch.
#pragma once
#include "sm90.cuh"
#include "work_tile.cuh"

// A cluster of KBatch blocks for each tile. scheduler.py chooses the numbers.
struct ClusterScheduler {
  int kbatch;
  int steps, longer_parts;  // every part has `steps` steps, and the first `longer_parts` have one more
  int reciprocal;           // ceil(2^16 / kbatch)
  int n_blocks;

  DEVICE int first_step(int part) const { return part * steps + min(part, longer_parts); }
  DEVICE int divide(int small) const { return small * reciprocal >> 16; }

  // The grid is (KBatch x M blocks, N blocks). For several problems it is one row, with their idle blocks last.
  template <typename Visit>
  DEVICE void for_each(Visit visit) const {
    const int part = cluster_rank();
#if SEVERAL_PROBLEMS
    const int token = cluster_index() / n_blocks * BLOCK_M, column = cluster_index() % n_blocks * BLOCK_N;
#else
    const int token = cluster_index() * BLOCK_M, column = (int)blockIdx.y * BLOCK_N;
#endif
    visit(WorkTile{token, column, first_step(part), first_step(part + 1), -1});
  }
};
