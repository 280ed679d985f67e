// The problem visitor of a kernel that computes one GEMM. A visitor is the kernel's argument, and maps each work tile
// to the operands of the problem that it is in.
#pragma once
#include "work_tile.cuh"

template <typename Activations, typename Weights, typename Epilogue, typename Scheduler>
struct SingleProblem {
  Activations x;
  void* scratch;
  Weights w;
  Epilogue out;
  Scheduler scheduler;

  DEVICE const Activations& first_activations() const { return x; }
  DEVICE bool reads_weights_once() const { return out.m <= BLOCK_M; }

  // Every thread calls this first. `storage` is VISITOR_BYTES of shared memory.
  DEVICE void prepare(u32 storage) const {}

  // Calls visit(work, x, w, out) for each work tile of this block.
  template <typename Visit>
  DEVICE void for_each(u32 storage, Visit visit) const {
    scheduler.for_each([&](const WorkTile& work) { visit(work, x, w, out); });
  }
};
