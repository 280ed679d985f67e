// Turns 4-bit codes into E4M3, exactly, and leaves their scales to the sums.
#pragma once
#include "formats/int4/decoder.cuh"

// A byte from 0 to 15 reads in E4M3 as itself times 2^-9. So code - zero needs only a sign and a magnitude.
class Int4Fp8Decoder : public Int4Decoder {
  static constexpr u32 NIBBLES = 0x0f0f0f0f, BYTE_SIGNS = 0x80808080;

 public:
  static constexpr int GROUP_K = TILE_K / TILE_GROUPS;
  static constexpr bool HAS_GAIN = false;

  // An MMA takes two words, each with four codes of either column.
  DEVICE void decode(int mma, u32 (&a)[4]) const {
    UNROLL for (int i = 0; i < 4; i++) {
      const int column = i % 2;
      const u32 codes = words[mma * 2 + i / 2] >> column * 4 & NIBBLES;
      const u32 zero = (zeros[group(mma)] >> column * 8 & 0xff) * 0x01010101;
      if (ZERO_POINTS)
        a[i] = mask_and_fill(zero + ~BYTE_SIGNS - codes, BYTE_SIGNS, byte_distances(codes, zero));
      else  // A code under 8 is measured from 0x88, which sets the sign too.
        a[i] = byte_distances(codes, mask_and_flip(words[mma * 2 + i / 2] << 4 - column * 4, BYTE_SIGNS, 0x88888888));
    }
  }

  DEVICE float scale(int mma, int column) const { return widen(scales[group(mma)] >> column * 16) * 0x1p9f; }

 private:
  static DEVICE int group(int mma) { return mma * 32 / GROUP_K; }
};
