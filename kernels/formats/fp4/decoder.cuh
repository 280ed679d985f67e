// Reads and dequantises E2M1 codes, with a byte of scale for each group.
//
// With its sign in bit 15, and its other three bits astride the lowest of the exponent, a code reads as its value
// times 2^-126 in bf16, or 2^-14 in fp16. Packing has raised the group's scale to make up for that, and the row's
// scale, which row_scales.cuh applies, for the rest.
#pragma once
#include "formats/packed/tile.cuh"

// A lane's weight fragments for 16 columns of a tile: two columns, and four values of K in each of the 8 MMAs.
template <typename Scale>
class Fp4Decoder : public PackedTile {
  static constexpr int MMAS = TILE_K / 16;
  static constexpr int GAP = BF16 ? 6 : 3;  // the bits that must open between a sign and its magnitude
  static constexpr u32 PLACED_CODES = PAIR_SIGNS | 0x70007000 >> GAP;
  static constexpr int PARTNER = BF16 ? 1 : 2;  // Nibbles i and i ^ PARTNER do not overlap once opened.
  static constexpr u32 LOW_BYTES = 0x4140, HIGH_BYTES = 0x4342;  // each under a byte of zero
  // The widest tiles have no registers to hold NVFP4's scales in, and time to load each as it is needed.
  static constexpr bool HOLDS_SCALES = TILE_GROUPS < 8 || N_FRAGMENTS == 1 || BLOCK_M < 96;

  u32 own_scales;

 protected:
  u32 words[MMAS], scales[TILE_GROUPS / 2];

 public:
  DEVICE void load(u32 tile, int thread) {
    own_scales = tile + CODE_BYTES + thread / 4 * sizeof scales;
    load_shared_words(tile + thread * 16, words);
    load_shared_words(tile + CODE_BYTES / 2 + thread * 16, words + 4);
    if constexpr (HOLDS_SCALES && sizeof scales == 16) {
      load_shared_words(own_scales, scales);
    } else if constexpr (HOLDS_SCALES) {
      UNROLL for (int i = 0; i < TILE_GROUPS / 2; i++) scales[i] = load_shared_u32(own_scales + i * 4);
    }
  }

  // The first operand of MMA number `mma`. Partners share their select, so placing eight codes takes ten instructions.
  DEVICE void decode(int mma, u32 (&a)[4]) const {
    const int group = mma * TILE_GROUPS / MMAS;
    const u32 bytes = HOLDS_SCALES ? scales[group / 2] : load_shared_u16(own_scales + group * 2);
    const u32 scale = Scale::widen(__byte_perm(bytes, 0, HOLDS_SCALES && group % 2 ? HIGH_BYTES : LOW_BYTES));
    const u32 signs = words[mma], magnitudes = rotate_left(signs, 32 - GAP);
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 opened = select_bits(sign_bits(i) | sign_bits(i ^ PARTNER), signs, magnitudes);
      const u32 placed = rotate_left(opened, 12 - i * 4) & PLACED_CODES;
      a[i] = pair_multiply(placed, repeat_half(scale, i % 2));
    }
  }

 private:
  static DEVICE u32 sign_bits(int nibble) { return 0x00080008 << nibble * 4; }
};

// A byte is a bf16 exponent, which is 254 for the row's largest. fp16 has the top 30 of those, and zero for the rest.
struct Mxfp4Scale {
  static constexpr u32 FP16_ZERO = 224 * 0x00010001;

  static DEVICE u32 widen(u32 bytes) { return BF16 ? bytes << 7 : (pair_max(bytes, FP16_ZERO) - FP16_ZERO) << 10; }
};

// A byte is an fp16 exponent and three bits of mantissa. In bf16 it takes the top 32 exponents.
struct Nvfp4Scale {
  static constexpr u32 BF16_TOP_EXPONENTS = 0x70007000;

  static DEVICE u32 widen(u32 bytes) { return BF16 ? bytes * 16 + BF16_TOP_EXPONENTS : bytes << 7; }
};

using Mxfp4Decoder = Fp4Decoder<Mxfp4Scale>;
using Nvfp4Decoder = Fp4Decoder<Nvfp4Scale>;
