// A batch of products of one size. The schedule sees their M blocks laid end to end.
#pragma once
#include "plain.cuh"
#include "rounded_output.cuh"
#include "segment.cuh"

using Output = RoundedOutput;

template <typename Activations, typename Schedule>
struct Products {
  Activations x;  // These three are the first product's.
  Weights w;
  Output out;
  i64 x_stride, w_stride;  // from one product to the next, in bytes
  void* scratch;
  Schedule schedule;

  DEVICE void take_notes(u32 notes) const {}

  template <typename Work>
  DEVICE void for_each(u32 notes, Work work) const {
    const u32 padded_m = (out.m + BLOCK_M - 1) / BLOCK_M * BLOCK_M;
    schedule.for_each([&](Segment segment) {
      const u32 index = segment.token / padded_m;
      segment.token -= index * padded_m;
      Activations own_x = x;
      Weights own_w = w;
      Output own_out = out;
      own_x.values += index * x_stride;
      own_w.values += index * w_stride;
      own_out.values += (u64)index * out.m * out.n;
      work(segment, own_x, own_w, own_out);
    });
  }
};
