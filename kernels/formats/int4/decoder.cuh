// Reads and dequantises 4-bit codes.
#pragma once
#include "formats/packed/tile.cuh"

// A lane's weight fragments for 16 columns of a tile: two columns, and four values of K in each of the 8 MMAs.
class Int4Decoder : public PackedTile {
  // A nibble set into the mantissa of BASE reads as BASE + nibble, exactly.
  static constexpr u32 BASE = BF16 ? 0x43004300 : 0x64006400;  // 128 or 1024
  static constexpr u32 LOW_NIBBLES = 0x000f000f, HIGH_NIBBLES = 0x00f000f0;
  // fp16 has room for the high nibble too, which saves two shifts. It reads as 16 * (64 + nibble).
  static constexpr u32 SIXTEENTH = 0x2c002c00, SIXTY_FOUR = 0x54005400;
  static constexpr u32 SYMMETRIC_ZEROS = 0x0808, FIRST_BYTE_TWICE = 0x4040, SECOND_BYTE_TWICE = 0x4141;

  static constexpr int MMAS = TILE_K / 16;

 protected:
  u32 words[MMAS], scales[TILE_GROUPS], zeros[TILE_GROUPS];

 public:
  DEVICE void load(u32 tile, int thread) {
    const int pair = thread / 4;
    load_shared_words(tile + thread * 16, words);
    load_shared_words(tile + CODE_BYTES / 2 + thread * 16, words + 4);
    UNROLL for (int g = 0; g < TILE_GROUPS; g++) {
      const int column = g * TILE_N + pair * 2;
      scales[g] = load_shared_u32(tile + CODE_BYTES + column * 2);
      zeros[g] = ZERO_POINTS ? load_shared_u16(tile + CODE_BYTES + SCALE_BYTES + column) : SYMMETRIC_ZEROS;
    }
  }

  // The first operand of MMA number `mma`: (code - zero) * scale, rounded once.
  DEVICE void decode(int mma, u32 (&a)[4]) const {
    const int group = mma * TILE_GROUPS / MMAS;
    const u32 left_zero = __byte_perm(zeros[group], 0, FIRST_BYTE_TWICE);
    const u32 right_zero = __byte_perm(zeros[group], 0, SECOND_BYTE_TWICE);
    UNROLL for (int far = 0; far < 2; far++) {
      const u32 word = words[mma] >> far * 8;
      const u32 left = low_nibbles_minus(word, left_zero);
      const u32 right = BF16 ? low_nibbles_minus(word >> 4, right_zero) : high_nibbles_minus(word, right_zero);
      a[far * 2] = pair_multiply(left, repeat_first(scales[group]));
      a[far * 2 + 1] = pair_multiply(right, repeat_second(scales[group]));
    }
  }

 private:
  static DEVICE u32 low_nibbles_minus(u32 word, u32 zero) {
    return pair_add(mask_and_fill(word, LOW_NIBBLES, BASE), PAIR_SIGNS | BASE | zero);
  }
  static DEVICE u32 high_nibbles_minus(u32 word, u32 zero) {
    return pair_fma(mask_and_fill(word, HIGH_NIBBLES, BASE), SIXTEENTH, PAIR_SIGNS | SIXTY_FOUR | zero << 4);
  }
};
