// Split-K inside a thread-block cluster, summed through distributed shared memory: no scratch, no second launch.
#pragma once
#include "accumulator.cuh"
#include "work_tile.cuh"
#include "sm90.cuh"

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

// Adds up a tile that is spread over the blocks of a cluster, and over K_SLICES slices of K in each, and stores it.
//
// A unit is one warp's worth of fragments. Units are dealt to the blocks round-robin; every warp sends its units to
// their blocks' buffers, and each block adds its own in a fixed order, which keeps equal calls bit-equal.
class ClusterSum {
  static constexpr int SLICE_WARPS = BLOCK_N / 16 / N_FRAGMENTS, WARPS = K_SLICES * SLICE_WARPS;
  static constexpr int ROW_UNITS = BLOCK_N / 16, UNIT_BYTES = 32 * sizeof(float4), SYNC_ID = 2;

 public:
  // `buffer` may be memory that the main loop used; `arrived` is a fresh barrier for one arrival.
  static DEVICE void store(const Accumulator& sums, const ClusterScheduler& scheduler, const Epilogue& out, int token,
                           int column, int warp, u32 buffer, Barrier arrived) {
    const int kbatch = scheduler.kbatch, rank = cluster_rank(), parts = kbatch * K_SLICES;
    const int fragment_rows = min(M_FRAGMENTS, (out.m - token + 7) / 8);
    const int own_units = scheduler.divide(fragment_rows * ROW_UNITS + kbatch - 1 - rank);
    const int part = rank * K_SLICES + warp / SLICE_WARPS, member = warp % SLICE_WARPS;
    const auto place = [&](int slot, int from) { return buffer + (slot * parts + from) * UNIT_BYTES + lane_id() * 16; };

    if (kbatch > 1) {
      if (threadIdx.x == 0) arrived.arrive_expecting(own_units * (parts - K_SLICES) * UNIT_BYTES);
      cluster_meet();
    } else {
      threads_sync<SYNC_ID, WARPS * 32>();
    }

    UNROLL for (int p = 0; p < M_FRAGMENTS; p++) {
      if (p >= fragment_rows) break;
      UNROLL for (int s = 0; s < N_FRAGMENTS; s++) {
        const int unit = p * ROW_UNITS + (member / 4 * N_FRAGMENTS + s) * 4 + member % 4;
        const int slot = scheduler.divide(unit), target = unit - slot * kbatch;
        if (target == rank)
          store_shared(place(slot, part), sums.get(s, p));
        else
          send(target, place(slot, part), sums.get(s, p), arrived);
      }
    }
    threads_sync<SYNC_ID, WARPS * 32>();
    if (kbatch > 1) arrived.wait(0);

#pragma unroll 2
    for (int slot = warp; slot < own_units; slot += WARPS) {
      float4 total = load_shared_float4(place(slot, 0)) + load_shared_float4(place(slot, 1));
#pragma unroll 1
      for (int from = 2; from < parts; from++) total = total + load_shared_float4(place(slot, from));
      const u32 unit = slot * kbatch + rank;
      out.store(token + unit / ROW_UNITS * 8, column + unit % ROW_UNITS * 16, total);
    }
  }
};
