// Split-K inside a thread-block cluster, summed through distributed shared memory: no scratch, no second launch.
#pragma once
#include "accumulator.cuh"
#include "segment.cuh"
#include "sm90.cuh"

// A cluster of KBatch blocks for each tile. schedule.py chooses the numbers.
struct ClusterSchedule {
  int kbatch;
  int steps, longer_parts;  // every part has `steps` steps, and the first `longer_parts` have one more
  int reciprocal;           // ceil(2^16 / kbatch)
#if SEVERAL_PRODUCTS
  int n_blocks;
#endif

  DEVICE int first_step(int part) const { return part * steps + min(part, longer_parts); }
  DEVICE int divide(int small) const { return small * reciprocal >> 16; }

  // The grid is (KBatch x M blocks, N blocks). For several products it is one row, with their idle blocks last.
  template <typename Work>
  DEVICE void for_each(Work work) const {
    const int part = cluster_rank();
#if SEVERAL_PRODUCTS
    const int token = cluster_index() / n_blocks * BLOCK_M, column = cluster_index() % n_blocks * BLOCK_N;
#else
    const int token = cluster_index() * BLOCK_M, column = (int)blockIdx.y * BLOCK_N;
#endif
    work(Segment{token, column, first_step(part), first_step(part + 1), -1});
  }
};

// Adds up a tile that is spread over the blocks of a cluster, and over TEAMS teams of warps in each, and stores it.
//
// A unit is one warp-wide patch. Units are dealt to the blocks round-robin; every warp sends its units to
// their blocks' inboxes, and each block adds its own in a fixed order, which keeps equal calls bit-equal.
class ClusterSum {
  static constexpr int TEAM_WARPS = BLOCK_N / 16 / STRIPS, WARPS = TEAMS * TEAM_WARPS;
  static constexpr int ROW_UNITS = BLOCK_N / 16, UNIT_BYTES = 32 * sizeof(float4), SYNC_ID = 2;

 public:
  // `inbox` may be memory that the main loop used; `arrived` is a fresh barrier for one arrival.
  static DEVICE void store(const Accumulator& sums, const ClusterSchedule& schedule, const Output& out, int token,
                           int column, int warp, u32 inbox, Barrier arrived) {
    const int kbatch = schedule.kbatch, rank = cluster_rank(), parts = kbatch * TEAMS;
    const int patch_rows = min(PATCHES, (out.m - token + 7) / 8);
    const int own_units = schedule.divide(patch_rows * ROW_UNITS + kbatch - 1 - rank);
    const int part = rank * TEAMS + warp / TEAM_WARPS, member = warp % TEAM_WARPS;
    const auto place = [&](int slot, int from) { return inbox + (slot * parts + from) * UNIT_BYTES + lane_id() * 16; };

    if (kbatch > 1) {
      if (threadIdx.x == 0) arrived.arrive_expecting(own_units * (parts - TEAMS) * UNIT_BYTES);
      cluster_meet();
    } else {
      threads_sync<SYNC_ID, WARPS * 32>();
    }

    UNROLL for (int p = 0; p < PATCHES; p++) {
      if (p >= patch_rows) break;
      UNROLL for (int s = 0; s < STRIPS; s++) {
        const int unit = p * ROW_UNITS + (member / 4 * STRIPS + s) * 4 + member % 4;
        const int slot = schedule.divide(unit), target = unit - slot * kbatch;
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
