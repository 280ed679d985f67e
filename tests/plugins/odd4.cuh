#pragma once
#include "formats/packed/tile.cuh"

// nibble [load 2][quarter 4][pair 8][quad 4][mma 4][far k 2][next n 2][next k 2]
class Odd4Decoder : public PackedTile {
  u32 words[8], scales;

 public:
  DEVICE void load(u32 tile, int thread) {
    UNROLL for (int i = 0; i < 2; i++) load_shared_words(tile + i * CODE_BYTES / 2 + thread * 16, words + i * 4);
    scales = load_shared_u32(tile + CODE_BYTES + thread / 4 * 4);
  }

  DEVICE void decode(int mma, u32 (&a)[4]) const {
    UNROLL for (int i = 0; i < 4; i++) {
      const int byte = words[mma] >> i * 8 & 0xff;
      const u32 values = round_to_pair(byte % 16 * 2 - 15, byte / 16 * 2 - 15);
      a[i] = pair_multiply(values, repeat_half(scales, i % 2));
    }
  }
};
