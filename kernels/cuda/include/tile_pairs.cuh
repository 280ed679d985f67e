// Which weights each lane multiplies. A block's tiles are normally consecutive, and each has a warpgroup to itself.
//
// With PAIRED_TILES the weights are a gate and then its up, each of whole tiles, and a block takes a tile of either in
// turn. The two warpgroups of such a pair share both, so that a warp ends with the gate and the up of eight columns:
//
//                 warp  0   1   2   3   4   5   6   7
//   lanes 0 to 15     | 0 | 8 |16 |24 |32 |40 |48 |56 |  the first column, in the gate's tile j
//   lanes 16 to 31    | 0 | 8 |16 |24 |32 |40 |48 |56 |  in up's tile j
//
// So neither the packed weights nor the sums over K need know of the pairs.
#pragma once
#include "ptx.cuh"

// The tile that a lane reads in place of `n_tile`, and the thread of layout.py whose share of it the lane takes.
struct WeightShare {
  int n_tile, thread;

  DEVICE WeightShare(int own_tile, int quarter)
      : n_tile(PAIRED_TILES ? own_tile / 2 * 2 + lane_id() / 16 : own_tile),
        thread(PAIRED_TILES ? own_tile % 2 * 64 + quarter * 16 + lane_id() % 16 : quarter * 32 + lane_id()) {}
};

// Where a tile, as blocks count them, lies among the `n_tiles` of the weights.
DEVICE int stored_tile(int n_tile, int n_tiles) {
  return PAIRED_TILES ? n_tile / 2 + n_tile % 2 * (n_tiles / 2) : n_tile;
}
