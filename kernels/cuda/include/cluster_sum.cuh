// Adds up a tile that is spread over K_SLICES slices of K in each block of a cluster, and stores it.
//
// A unit is one warp's worth of fragments. The slices first deal their units among themselves and add them, since
// distributed shared memory is slow. Then the blocks do the same, from left to right, which keeps equal calls
// bit-equal.
#pragma once
#include "accumulator.cuh"
#include "cluster_k.cuh"

class ClusterSum {
  static constexpr int SLICE_WARPS = BLOCK_N / 16 / N_FRAGMENTS, WARPS = K_SLICES * SLICE_WARPS;
  static constexpr int UNITS = M_FRAGMENTS * N_FRAGMENTS, SHARE = (UNITS + K_SLICES - 1) / K_SLICES;  // of a warp
  static constexpr int UNIT_BYTES = 32 * sizeof(float4), SYNC_ID = 2;
  static constexpr int SLICES_BYTES = K_SLICES > 1 ? K_SLICES * SHARE * WARPS * UNIT_BYTES : 0;

  const ClusterScheduler& scheduler;
  const u32 warp, buffer;
  const int slice;
  float4 share[SHARE];  // The units number i * K_SLICES + slice.

 public:
  // `buffer` may be memory that the main loop used.
  DEVICE ClusterSum(const ClusterScheduler& scheduler, u32 warp, u32 buffer)
      : scheduler(scheduler),
        warp(warp),
        buffer(buffer + lane_id() * sizeof(float4)),
        slice(K_SLICES > 1 ? warp / SLICE_WARPS : 0) {}

  // `column` is the warp's first, and `arrived` a fresh barrier for one arrival of each warp.
  DEVICE void store(const Accumulator& sums, const Epilogue& out, int token, int column, Barrier arrived) {
    const int units_with_tokens = min(M_FRAGMENTS, (out.m - token + 7) / 8) * N_FRAGMENTS;
    const int count = (units_with_tokens + K_SLICES - 1 - slice) / K_SLICES;
    const auto store_unit = [&](int i, float4 total) {
      const u32 unit = i * K_SLICES + slice;
      out.store(token + unit / N_FRAGMENTS * 8, column + unit % N_FRAGMENTS * 64, total);
    };
    if (scheduler.kbatch > 1) cluster_arrive();
    add_slices(sums);
    if (scheduler.kbatch > 1) return add_blocks(count, arrived, store_unit);
    UNROLL for (int i = 0; i < SHARE; i++) {
      if (UNITS % K_SLICES == 0 || i < count) store_unit(i, share[i]);
    }
  }

 private:
  DEVICE void add_slices(const Accumulator& sums) {
    const auto place = [&](u32 from, int unit) { return buffer + (from * SHARE * K_SLICES + unit) * UNIT_BYTES; };
    if (K_SLICES > 1) threads_sync<SYNC_ID, WARPS * 32>();
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
      const float4 own = sums.get(unit % N_FRAGMENTS, unit / N_FRAGMENTS);
      const bool keeps = K_SLICES == 1 || unit % K_SLICES == slice;
      if (keeps || unit % K_SLICES == 0) share[unit / K_SLICES] = own;
      if (K_SLICES > 1) store_shared_if(!keeps, place(warp, unit), own);
    }
    if (K_SLICES > 1) threads_sync<SYNC_ID, WARPS * 32>();
    UNROLL for (int ahead = 1; ahead < K_SLICES; ahead++) {
      const u32 from = (warp + ahead * SLICE_WARPS) % WARPS;
      UNROLL for (int i = 0; i < SHARE; i++) {
        share[i] = share[i] + load_shared_float4(place(from, slice) + i * K_SLICES * UNIT_BYTES);
      }
    }
  }

  // The warps' shares, laid end to end, are dealt to the blocks round-robin. Only the first `count` of each matter.
  template <typename Store>
  DEVICE void add_blocks(int count, Barrier arrived, Store store_unit) const {
    const int kbatch = scheduler.kbatch, rank = cluster_rank(), first = warp * SHARE;
    const auto next_own_slot = [&](int i) { return scheduler.divide(first + i + kbatch - 1 - rank); };
    const auto place = [&](int slot, int from) { return buffer + SLICES_BYTES + (slot * kbatch + from) * UNIT_BYTES; };
    const int first_slot = next_own_slot(0), last_slot = next_own_slot(count);

    if (lane_id() == 0) arrived.arrive_expecting((last_slot - first_slot) * (kbatch - 1) * UNIT_BYTES);
    cluster_wait();
    UNROLL for (int i = 0; i < SHARE; i++) {
      const int slot = scheduler.divide(first + i), target = first + i - slot * kbatch;
      if (i < count && target != rank) send(target, place(slot, rank), share[i], arrived);
    }
    UNROLL for (int i = 0; i < SHARE; i++) {
      const int slot = scheduler.divide(first + i), target = first + i - slot * kbatch;
      if (i < count && target == rank) store_shared(place(slot, rank), share[i]);
    }
    arrived.wait(0);

    constexpr int AT_ONCE = SHARE > 4 ? 4 : SHARE > 2 ? 2 : 1;
#pragma unroll 1
    for (int slot = first_slot; slot < last_slot; slot += AT_ONCE) {
      const auto load = [&](int i, int from) { return load_shared_float4(place(min(slot + i, last_slot - 1), from)); };
      float4 totals[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) totals[i] = load(i, 0) + load(i, 1);
#pragma unroll 1
      for (int from = 2; from < kbatch; from++) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) totals[i] = totals[i] + load(i, from);
      }
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        if (i == 0 || slot + i < last_slot) store_unit((slot + i) * kbatch + rank - first, totals[i]);
      }
    }
  }
};
