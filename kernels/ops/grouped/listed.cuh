// Groups that each have their own sizes and tensors. They travel in the kernel's argument, so a call copies nothing.
#pragma once
#include "segment.cuh"

template <typename Activations, typename Schedule>
struct Products {
  struct Group {
    Activations x;
    Weights w;
    Output out;
    int steps;        // of K
    int first_token;  // in the schedule's count, where every group starts a new block
  };

  Group groups[EXPERTS];  // Those without rows are left out, and the rest of the array is unused.
  void* scratch;
  int count;
  Schedule schedule;

  DEVICE const Activations& first_activations() const { return groups[0].x; }
  DEVICE bool reads_weights_once() const { return groups[0].out.m <= BLOCK_M; }
  DEVICE void take_notes(u32 notes) const {}

  // The schedule is for the largest N and K, so a group skips some tiles, and the ends of others.
  template <typename Work>
  DEVICE void for_each(u32 notes, Work work) const {
    schedule.for_each([&](Segment segment) {
      int index = count - 1;
#pragma unroll 1
      while (groups[index].first_token > segment.token) index--;
      const Group& group = groups[index];
      segment.token -= group.first_token;
      segment.last = min(segment.last, group.steps);
      if (segment.token < group.out.m && segment.column < group.out.n) work(segment, group.x, group.w, group.out);
    });
  }
};
