// Reads and dequantises 4-bit codes.
#pragma once
#include "formats/int4/gain.cuh"
#include "formats/packed/tile.cuh"

// A lane's weight fragments for 16 columns of a tile: two columns, and four values of K in each of the 8 MMAs.
class Int4Decoder : public PackedTile {
  // A nibble set into the mantissa of BASE reads as BASE + nibble, exactly.
  static constexpr u32 BASE = BF16 ? 0x43004300 : 0x64006400;  // 128 or 1024
  static constexpr u32 LOW_NIBBLES = 0x000f000f, HIGH_NIBBLES = 0x00f000f0;
  static constexpr u32 SYMMETRIC_ZEROS = 0x0808, FIRST_BYTE_TWICE = 0x4040, SECOND_BYTE_TWICE = 0x4141;

  static constexpr int MMAS = TILE_K / 16;

 protected:
  u32 words[MMAS], scales[TILE_GROUPS], zeros[TILE_GROUPS];

 public:
  using Gain = Int4Gain;
  // A zero point times its scale would not be exact, and the groups of a tile might need different gains.
  static constexpr bool HAS_GAIN = !ZERO_POINTS && (Gain::IS_FIXED || TILE_GROUPS == 1);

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
    const u32 both = BF16 ? pair_multiply(scales[group], powers_of_two(0, 2)) : scales[group];
    UNROLL for (int far = 0; far < 2; far++) {
      const u32 word = words[mma] >> far * 8;
      const u32 left = low_nibbles_minus(word, left_zero);
      const u32 right = high_nibbles_minus(word, right_zero);
      a[far * 2] = pair_multiply(left, repeat_half(both, 0));
      a[far * 2 + 1] = pair_multiply(right, repeat_half(both, 1));
    }
  }

  // The same times the gain, in 9 instructions instead of 13.
  DEVICE void decode(int mma, Gain gain, u32 (&a)[4]) const {
    const u32 own = scales[mma * TILE_GROUPS / MMAS], multipliers = gain.multipliers(own), addends = gain.addends(own);
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 masked = words[mma] >> i / 2 * 8 & (i % 2 ? HIGH_NIBBLES : LOW_NIBBLES);
      a[i] = pair_fma(masked, repeat_half(multipliers, i % 2), repeat_half(addends, i % 2));
    }
  }
  DEVICE bool suits(Gain gain) const { return gain.suits(scales[0]); }
  DEVICE Gain best_gain() const { return Gain::best_for(scales[0]); }

 private:
  static DEVICE u32 low_nibbles_minus(u32 word, u32 zero) {
    return pair_add(mask_and_fill(word, LOW_NIBBLES, BASE), PAIR_SIGNS | BASE | zero);
  }
  // Decoded where they lie, they save two shifts.
  static DEVICE u32 high_nibbles_minus(u32 word, u32 zero) {
#if BF16  // They read as subnormals, which no factor can bring above a quarter of their value.
    const u32 offset = pair_fma(BASE | zero, PAIR_SIGNS | powers_of_two(-2, -2), powers_of_two(5, 5));
    return pair_fma(word & HIGH_NIBBLES, powers_of_two(127, 127), offset);
#else  // They read as 16 * (64 + nibble).
    const u32 offset = PAIR_SIGNS | powers_of_two(6, 6) | zero << 4;
    return pair_fma(mask_and_fill(word, HIGH_NIBBLES, BASE), powers_of_two(-4, -4), offset);
#endif
  }
};
