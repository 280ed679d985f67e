// The parts of K that a cluster would sum side by side, summed one after another in one block, with the same bits.
#pragma once
#include "stream_k.cuh"

// A persistent grid of whole tiles. scheduler.py chooses the numbers.
struct SerialScheduler : StreamKScheduler {
  int part_steps, longer_parts;  // as in ClusterScheduler

  DEVICE int first_step(int part) const { return part * part_steps + min(part, longer_parts); }

  // Calls sum(into, part) for each part that has steps. The first starts from `total`, and the others from zero.
  template <typename SumPart>
  DEVICE void sum_parts(Accumulator& total, const WorkTile& work, SumPart sum) const {
    constexpr int SUMS = M_FRAGMENTS * 4;
    if (SEVERAL_PROBLEMS && work.last == 0) return;
    Accumulator own = total;
    UNROLL for (int i = 0; i < N_FRAGMENTS * SUMS; i++) total.values[i / SUMS][i % SUMS] = -0.f;  // It changes no bit.
#pragma unroll 1
    for (int part = 0; first_step(part) < work.last; part++) {  // One of several problems may end early.
      sum(own, {work.token, work.column, first_step(part), min(first_step(part + 1), work.last), -1});
      UNROLL for (int n = 0; n < N_FRAGMENTS; n++) {  // A plain sum might fuse with the product by a part's scale.
        UNROLL for (int i = 0; i < SUMS; i++) {
          total.values[n][i] = __fadd_rn(total.values[n][i], own.values[n][i]);
          own.values[n][i] = 0;
        }
      }
    }
  }
};
