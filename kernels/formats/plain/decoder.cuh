// Weights that are not packed: a plain matrix, read in tiles of 64 output columns by 128 bytes of K.
#pragma once
#include "shared_tile.cuh"

// A lane's weight fragments for 16 columns of a tile.
struct PlainDecoder {
  static constexpr int HALVES = 64;  // The tile is moved as if it held 16-bit values.
  using Shared = SharedTile<64, HALVES, TRANSPOSED_W>;

  static constexpr int TILE_N = 64, TILE_K = HALVES * 16 / BITS, TILE_BYTES = Shared::BYTES;
  static constexpr int COLUMN_GAP = 8;  // the MMA's own order, which a transposing ldmatrix cannot change
  static constexpr bool HAS_GAIN = false;

  struct Tile {
    const Matrix& matrix;
    int column, k;

    friend DEVICE void copy_tile(u32 target, Tile from) { Shared{target}.fill(from.matrix, from.column, from.k); }
  };
  struct Weights : Matrix {
    DEVICE Tile tile(int n_tile, int k_tile) const { return {*this, n_tile * TILE_N, k_tile * HALVES}; }
  };

  DEVICE void load(u32 address, int thread) { tile = {address}, quarter = (u32)thread / 32; }
  DEVICE void decode(int mma, u32 (&a)[4]) const {
    tile.load(quarter * 2 + lane_id() / 8 % 2, mma * 2 + lane_id() / 16, a);
  }

 private:
  Shared tile;
  int quarter;
};
