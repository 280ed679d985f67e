// The argument of a kernel that computes one product. Operations with several products offer the same methods.
#pragma once
#include "segment.cuh"

template <typename Activations, typename Schedule>
struct Products {
  Activations x;
  void* scratch;
  Weights w;
  Output out;
  Schedule schedule;

  DEVICE const Activations& first_activations() const { return x; }
  DEVICE bool reads_weights_once() const { return out.m <= BLOCK_M; }

  // Every thread calls this first. `notes` is NOTES_BYTES of shared memory.
  DEVICE void take_notes(u32 notes) const {}

  // Calls work(segment, x, w, out) for each segment of this block, with the operands of the product that it is in.
  template <typename Work>
  DEVICE void for_each(u32 notes, Work work) const {
    schedule.for_each([&](const Segment& segment) { work(segment, x, w, out); });
  }
};
