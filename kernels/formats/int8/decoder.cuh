// Reads and dequantises 8-bit codes, which are stored as the value plus 128.
#pragma once
#include "formats/packed/tile.cuh"

// A lane's weight fragments for 16 columns of a tile: two columns, and four values of K in each of the 8 MMAs.
class Int8Decoder : public PackedTile {
  // A byte set into the mantissa of fp16's 1024 reads as 1024 + 128 + value, exactly.
  static constexpr u32 UPPER_BYTES_OF_1024 = 0x64646464, MINUS_1152 = 0xe480e480;
  static constexpr u32 EVEN_BYTES = 0x4240, ODD_BYTES = 0x4341;  // each under a byte of the second word
  // bf16's 128 has room for only seven bits. The eighth says whether to take 128 or 256 from that.
  static constexpr u32 BASE = 0x43004300, MINUS_256 = 0xc380c380, LOW_BITS = 0x007f007f, TOP_BITS = 0x00800080;

  static constexpr int MMAS = TILE_K / 16;

  u32 words[MMAS * 2], scales[TILE_GROUPS];

 public:
  DEVICE void load(u32 tile, int thread) {
    const int pair = thread / 4;
    UNROLL for (int i = 0; i < 4; i++) load_shared_words(tile + i * CODE_BYTES / 4 + thread * 16, words + i * 4);
    UNROLL for (int g = 0; g < TILE_GROUPS; g++) {
      scales[g] = load_shared_u32(tile + CODE_BYTES + (g * TILE_N + pair * 2) * 2);
    }
  }

  // The first operand of MMA number `mma`: value * scale, rounded once.
  DEVICE void decode(int mma, u32 (&a)[4]) const {
    const u32 scale = scales[mma * TILE_GROUPS / MMAS];
    UNROLL for (int far = 0; far < 2; far++) {
      const u32 word = words[mma * 2 + far];
      const u32 left = BF16 ? even_bytes_as_bf16(word) : bytes_as_fp16(word, EVEN_BYTES);
      const u32 right = BF16 ? even_bytes_as_bf16(word >> 8) : bytes_as_fp16(word, ODD_BYTES);
      a[far * 2] = pair_multiply(left, repeat_half(scale, 0));
      a[far * 2 + 1] = pair_multiply(right, repeat_half(scale, 1));
    }
  }

 private:
  static DEVICE u32 bytes_as_fp16(u32 word, u32 which) {
    return pair_add(__byte_perm(word, UPPER_BYTES_OF_1024, which), MINUS_1152);
  }
  static DEVICE u32 even_bytes_as_bf16(u32 word) {
    return pair_add(mask_and_fill(word, LOW_BITS, BASE), mask_and_flip(word, TOP_BITS, MINUS_256));
  }
};
