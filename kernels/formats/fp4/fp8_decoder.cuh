// Turns MXFP4 into E4M3, with the groups' scales folded in as far as they differ within a tile.
#pragma once
#include "formats/fp4/decoder.cuh"

// E4M3 holds the codes exactly over 12 exponents. A group further below its row's largest in the tile reads as zero.
class Mxfp4Fp8Decoder : public Mxfp4Decoder {
  static constexpr int HEADROOM = 11;
  static constexpr u32 MAGNITUDES = 0x07070707, BYTE_SIGNS = 0x80808080;
  // The eight magnitudes times 2^-5, and what doubles them.
  static constexpr u32 LOW_TABLE = 0x14100800, HIGH_TABLE = 0x24201c18, LOW_STEP = 0x08080800, HIGH_STEP = 0x08080808;

 public:
  static constexpr int GROUP_K = TILE_K;

  // An MMA takes one group: two words, each with four codes of either column.
  DEVICE void decode(int mma, u32 (&a)[4]) const {
    UNROLL for (int i = 0; i < 4; i++) {
      const int column = i % 2, steps = exponent(mma, column) - top(column) + HEADROOM;
      const u32 low = steps < 0 ? 0 : LOW_TABLE + steps * LOW_STEP,
                high = steps < 0 ? 0 : HIGH_TABLE + steps * HIGH_STEP;
      const u32 word = words[mma * 2 + i / 2], magnitudes = word >> column * 4 & MAGNITUDES;
      const u32 selectors = __byte_perm(magnitudes + (magnitudes >> 4), 0, 0x4420);
      a[i] = mask_and_fill(word << 4 - column * 4, BYTE_SIGNS, select_bytes(low, high, selectors));
    }
  }

  // A stored exponent e stands for 2^(e - 253), and the top group's codes were multiplied by 2^6.
  DEVICE float scale(int mma, int column) const { return __uint_as_float(max(top(column) - 253 - 6 + 127, 0) << 23); }

 private:
  DEVICE int exponent(int group, int column) const {
    return __byte_perm(scales[group / 2], 0, 0x4440 + group % 2 * 2 + column);
  }
  DEVICE int top(int column) const {
    return max(max(exponent(0, column), exponent(1, column)), max(exponent(2, column), exponent(3, column)));
  }
};
