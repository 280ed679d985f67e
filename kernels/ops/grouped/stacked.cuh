// Stacked experts, whose rows lie one after another. Only the device knows how many each has.
// The scheduler sees their M blocks laid end to end, and then idle ones, since the grid is sized for the worst case.
#pragma once
#include "ptx.cuh"
#include "work_tile.cuh"

// The sum of `own` over the lanes below this one, but at most `limit`.
DEVICE u32 sum_below(u32 own, u32 limit) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const u32 lower = __shfl_up_sync(ALL_LANES, own, distance);
    if (lane_id() >= distance) own = min(limit, own + lower);
  }
  const u32 below = __shfl_up_sync(ALL_LANES, own, 1);
  return lane_id() ? below : 0;
}

// Where each expert's rows and M blocks start. Rows that the counts leave over go to one more expert, which multiplies
// nothing, and the entry after that holds the totals.
struct Starts {
  static constexpr int LEFT_OVER = EXPERTS, TOTALS = EXPERTS + 1, LANE_SHARE = TOTALS / 32 + 1;
  static_assert(VISITOR_BYTES >= 32 * LANE_SHARE * 8);

  u32 memory;

  DEVICE int row(int expert) const { return load_shared_u32(memory + expert * 8); }
  DEVICE int block(int expert) const { return load_shared_u32(memory + expert * 8 + 4); }

  // One warp calls this. Counts are cut to the `m` rows that exist, so that wrong ones cannot reach outside a tensor.
  DEVICE void write(const int* counts, i64 stride, u32 m) const {
    const int first = lane_id() * LANE_SHARE;
    u32 rows[LANE_SHARE], own_rows = 0, own_blocks = 0;
    UNROLL for (int i = 0; i < LANE_SHARE; i++) {
      rows[i] = first + i < EXPERTS ? max(0, __ldg(counts + (first + i) * stride)) : m;
      own_rows = min(m, own_rows + rows[i]);
    }
    u32 row = sum_below(own_rows, m);
    UNROLL for (int i = 0; i < LANE_SHARE; i++) {
      store_shared(memory + (first + i) * 8, row);
      rows[i] = min(rows[i], m - row);
      row += rows[i];
      own_blocks += blocks_for(rows[i]);
    }
    u32 block = sum_below(own_blocks, m);
    UNROLL for (int i = 0; i < LANE_SHARE; i++) {
      store_shared(memory + (first + i) * 8 + 4, block);
      block += blocks_for(rows[i]);
    }
  }

  // The last entry that starts at or before a block, which passes over experts without rows.
  DEVICE int owner(int wanted) const {
    int expert = 0;
    UNROLL for (int span = TOTALS + 1; span > 1; span -= span / 2) {
      if (block(expert + span / 2) <= wanted) expert += span / 2;
    }
    return expert;
  }

 private:
  static DEVICE u32 blocks_for(u32 rows) { return (rows + BLOCK_M - 1) / BLOCK_M; }
};

template <typename Activations, typename Weights, typename Epilogue, typename Scheduler>
struct StackedProblems {
  Activations x;
  Weights w;     // the first expert's
  Epilogue out;  // with the first expert's bias
  i64 expert_bytes;
  const int* counts;
  i64 count_stride;  // Of a 64-bit count only the low word is read.
  void* scratch;
  Scheduler scheduler;

  DEVICE const Activations& first_activations() const { return x; }
  DEVICE bool reads_weights_once() const { return out.m <= EXPERTS * BLOCK_M; }

  DEVICE void prepare(u32 storage) const {
    if (threadIdx.x < 32) Starts{storage}.write(counts, count_stride, out.m);
    __syncthreads();
  }

  // A block may load rows of the next expert, but stores only its own.
  template <typename Visit>
  DEVICE void for_each(u32 storage, Visit visit) const {
    const Starts starts = {storage};
    scheduler.for_each([&](WorkTile work) {
      const int expert = starts.owner(work.token / BLOCK_M);
      if (expert == Starts::TOTALS) return;
      work.token += starts.row(expert) - starts.block(expert) * BLOCK_M;
      if (expert == Starts::LEFT_OVER) work.last = 0;
      Weights own_w = w;
      Epilogue own_out = out;
      own_w.values += expert * expert_bytes;
      own_out.bias = out.bias && expert < EXPERTS ? out.bias + (i64)expert * out.n : nullptr;
      own_out.m = starts.row(expert + 1);
      visit(work, x, own_w, own_out);
    });
  }
};
