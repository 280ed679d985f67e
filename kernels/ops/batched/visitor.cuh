// A batch of problems of one size. The scheduler sees their M blocks laid end to end.
#pragma once
#include "work_tile.cuh"

template <typename Activations, typename Weights, typename Epilogue, typename Scheduler>
struct BatchedProblems {
  Activations x;  // These three are the first problem's.
  Weights w;
  Epilogue out;
  i64 x_stride, w_stride;  // from one problem to the next, in bytes
  void* scratch;
  Scheduler scheduler;

  DEVICE void prepare(u32 storage) const {}

  template <typename Visit>
  DEVICE void for_each(u32 storage, Visit visit) const {
    const u32 padded_m = (out.m + BLOCK_M - 1) / BLOCK_M * BLOCK_M;
    scheduler.for_each([&](WorkTile work) {
      const u32 index = work.token / padded_m;
      work.token -= index * padded_m;
      Activations own_x = x;
      Weights own_w = w;
      Epilogue own_out = out;
      own_x.values += index * x_stride;
      own_w.values += index * w_stride;
      own_out.values += (u64)index * out.m * out.n;
      visit(work, own_x, own_w, own_out);
    });
  }
};
