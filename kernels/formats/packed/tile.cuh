// One packed tile of 64 output columns by 128 values of K. layout.py draws it.
#pragma once
#include "tile_pairs.cuh"

// A format's decoder derives from this, and adds:
//   load(tile, thread)  reads the codes and scales of one of layout.py's 128 threads, from a tile in shared memory
//   decode(mma, a)      gives the weight fragment of the tile's MMA of that number
struct PackedTile {
  static constexpr int TILE_N = 64, TILE_K = 128, CODE_BYTES = TILE_N * TILE_K * BITS / 8;
  static constexpr int SCALE_BYTES = TILE_GROUPS * TILE_N * SCALE_BITS / 8;
  static constexpr int TILE_BYTES = CODE_BYTES + SCALE_BYTES + (ZERO_POINTS ? TILE_GROUPS * TILE_N : 0);
  static constexpr int COLUMN_GAP = 1;     // The codes are ordered so that a lane gets neighbouring columns.
  static constexpr bool HAS_GAIN = false;  // See gains.cuh.

  struct Weights {
    const char* values;
    int n_tiles, k_tiles;

    // Past an edge this repeats the last tile: its products meet zero activations, or are never stored.
    DEVICE const char* tile(int n_tile, int k_tile) const {
      return row(n_tile) + (u32)((BLOCK_K > TILE_K ? min(k_tile, k_tiles - 1) : k_tile) * TILE_BYTES);
    }
    DEVICE const float* row_scales(int n_tile) const { return (const float*)(row(n_tile) + k_tiles * TILE_BYTES); }
    DEVICE const char* row(int n_tile) const {
      return values + (u64)(u32)min(stored_tile(n_tile, n_tiles), n_tiles - 1) *
                          (u32)(k_tiles * TILE_BYTES + ROW_SCALES * TILE_N * 4);
    }
  };
};
