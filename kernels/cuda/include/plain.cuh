// Weights that are not packed: a plain matrix, read in tiles of 64 output columns by 128 bytes of K.
#pragma once
#include "panel.cuh"

constexpr int TILE_N = 64, TILE_K = 64, TILE_MMAS = TILE_K / 16;
constexpr int COLUMN_GAP = 8;  // the MMA's own order, which a transposing ldmatrix cannot change

using TilePanel = Panel<TILE_N, TILE_K, TRANSPOSED_W>;
constexpr int TILE_BYTES = TilePanel::BYTES;

struct PlainTile {
  const Matrix& matrix;
  int column, k;
};

struct Weights : Matrix {
  DEVICE PlainTile tile(int n_tile, int k_tile) const { return {*this, n_tile * TILE_N, k_tile * TILE_K}; }
};

DEVICE void copy_tile(u32 target, PlainTile tile) { TilePanel{target}.fill(tile.matrix, tile.column, tile.k); }

// One lane's share of a strip of 16 columns.
class Strip {
  TilePanel panel;
  int strip;

 public:
  DEVICE void load(u32 tile, int which) { panel = {tile}, strip = which; }
  DEVICE void operand(int mma, u32 (&a)[4]) const {
    panel.load(strip * 2 + lane_id() / 8 % 2, mma * 2 + lane_id() / 16, a);
  }
};
