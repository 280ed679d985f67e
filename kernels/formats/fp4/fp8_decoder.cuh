// Turns MXFP4 into E4M3, with the groups' scales folded in.
#pragma once
#include "formats/fp4/decoder.cuh"

// E4M3 holds the codes exactly over 12 exponents. A group further below its row's largest reads as zero.
class Mxfp4Fp8Decoder : public Mxfp4Decoder {
  static constexpr int LOWEST = 254 - 11;  // of the stored exponents
  static constexpr u32 MAGNITUDES = 0x07070707, BYTE_SIGNS = 0x80808080;
  // The eight magnitudes times 2^-5, and what doubles them.
  static constexpr u32 LOW_TABLE = 0x14100800, HIGH_TABLE = 0x24201c18, LOW_STEP = 0x08080800, HIGH_STEP = 0x08080808;

 public:
  static constexpr int GROUP_K = 4 * TILE_K;  // The scale never changes, so this only bounds the error.

  // An MMA takes one group: two words, each with four codes of either column.
  DEVICE void decode(int mma, u32 (&a)[4]) const {
    UNROLL for (int i = 0; i < 4; i++) {
      const int column = i % 2, exponent = __byte_perm(scales[mma / 2], 0, 0x4440 + mma % 2 * 2 + column);
      const u32 low = exponent * LOW_STEP + (LOW_TABLE - LOWEST * LOW_STEP);
      const u32 high = exponent * HIGH_STEP + (HIGH_TABLE - LOWEST * HIGH_STEP);
      const u32 word = words[mma * 2 + i / 2], magnitudes = word & (exponent < LOWEST ? 0 : MAGNITUDES << column * 4);
      const u32 selectors = column ? select_bytes(magnitudes + (magnitudes << 4), 0, 0x4431)
                                   : select_bytes(magnitudes + (magnitudes >> 4), 0, 0x4420);
      a[i] = mask_and_fill(word << 4 - column * 4, BYTE_SIGNS, select_bytes(low, high, selectors));
    }
  }

  // A stored exponent e stands for 2^(e - 253), and the largest group's codes were multiplied by 2^6.
  DEVICE float scale(int mma, int column) const { return 0x1p-5f; }
};
