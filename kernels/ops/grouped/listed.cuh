// Groups that each have their own sizes and tensors. They travel in the kernel's argument, so a call copies nothing.
#pragma once
#include "work_tile.cuh"

template <typename Activations, typename Weights, typename Epilogue, typename Scheduler>
struct ListedProblems {
  struct Group {
    Activations x;
    Weights w;
    Epilogue out;
    int steps;        // of K
    int first_token;  // in the scheduler's count, where every group starts a new block
  };

  Group groups[EXPERTS];  // Those without rows are left out, and the rest of the array is unused.
  void* scratch;
  int count;
  Scheduler scheduler;

  DEVICE const Activations& first_activations() const { return groups[0].x; }
  DEVICE bool reads_weights_once() const { return groups[0].out.m <= BLOCK_M; }
  DEVICE void prepare(u32 storage) const {}

  // The scheduler is for the largest N and K, so a group skips some tiles, and the ends of others.
  template <typename Visit>
  DEVICE void for_each(u32 storage, Visit visit) const {
    scheduler.for_each([&](WorkTile work) {
      int index = count - 1;
#pragma unroll 1
      while (groups[index].first_token > work.token) index--;
      const Group& group = groups[index];
      work.token -= group.first_token;
      work.last = min(work.last, group.steps);
      if (work.token < group.out.m && work.column < group.out.n) visit(work, group.x, group.w, group.out);
    });
  }
};
