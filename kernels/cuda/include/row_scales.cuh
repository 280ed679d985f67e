// The float32 scale that some formats have for each row of the weights. Each part of K is scaled by itself, so that
// neither a reduction nor an epilogue need know of it.
#pragma once
#include "accumulator.cuh"
#include "tile_pairs.cuh"
#include "work_tile.cuh"

#if ROW_SCALES
class RowScales {
  float values[N_FRAGMENTS][2];

 public:
  // Divides what the sums start from. A work tile without steps may have no weights to read.
  DEVICE RowScales(Accumulator& sums, const Decoder::Weights& w, const WorkTile& work, int column) {
    UNROLL for (int n = 0; n < N_FRAGMENTS; n++) {
      const WeightShare share((u32)column / 64 + n, (u32)column % 64 / 16);
      const float* own = w.row_scales(share.n_tile) + share.thread / 4 * 2;
      UNROLL for (int i = 0; i < 2; i++) values[n][i] = work.last > work.first ? __ldg(own + i) : 1;
    }
    sums.scale([&](int n, int i) { return reciprocal(values[n][i]); });
  }

  DEVICE void apply(Accumulator& sums) const {
    sums.scale([&](int n, int i) { return values[n][i]; });
  }
};
#else
struct RowScales {
  DEVICE RowScales(Accumulator&, const Decoder::Weights&, const WorkTile&, int) {}
  DEVICE void apply(Accumulator&) const {}
};
#endif
