// The powers of two by which a lane's two columns of symmetric codes may be decoded in one FMA.
//
// Masked where it lies, a code reads as a subnormal: itself times the type's least value, or 16 times that in a high
// nibble. So (code - 8) * scale is masked * multiplier + addend, rounded once, as long as the multiplier is finite.
// That takes a gain far below 1, at which the products must still be normal.
#pragma once
#include "ptx.cuh"

#if BF16
// One gain serves every scale from 2^-62 to 2^58.
struct Int4Gain {
  static constexpr bool IS_FIXED = true;

  static DEVICE Int4Gain best_for(u32 scales) { return {}; }
  DEVICE bool suits(u32 scales) const { return true; }
  DEVICE u32 multipliers(u32 scales) const { return pair_multiply(scales, powers_of_two(133 - 64, 129 - 64)); }
  DEVICE u32 addends(u32 scales) const { return pair_multiply(scales, PAIR_SIGNS | powers_of_two(3 - 64, 3 - 64)); }
  DEVICE float factor(int column) const { return 0x1p-64f; }
  DEVICE float inverse(int column) const { return 0x1p64f; }
};
#else
// A gain serves scales within a factor of 64 or more, so it follows them along K.
struct Int4Gain {
  static constexpr bool IS_FIXED = false;
  static constexpr u32 EXPONENTS = 0x7c007c00;

  u32 boosts = powers_of_two(7, 7);  // They bring the scales near 1. These first suit weights of about 0.02.

  // Packing refuses the scales whose exponents would leave none for their boost.
  static DEVICE Int4Gain best_for(u32 scales) { return {powers_of_two(14, 14) - (scales & EXPONENTS)}; }
  DEVICE bool suits(u32 scales) const {
    const u32 sizes = pair_abs(boosted(scales));
    const u32 too_small = pair_less(sizes, powers_of_two(-4, -8)) & pair_less(0, pair_abs(scales));
    return !(too_small | ~pair_less(sizes, powers_of_two(2, 2)));
  }
  DEVICE u32 multipliers(u32 scales) const { return pair_multiply(boosted(scales), powers_of_two(14, 14)); }
  DEVICE u32 addends(u32 scales) const { return pair_multiply(boosted(scales), PAIR_SIGNS | powers_of_two(-7, -3)); }
  DEVICE float factor(int column) const { return widen(boosts >> column * 16) * (column ? 0x1p-6f : 0x1p-10f); }
  DEVICE float inverse(int column) const { return __uint_as_float(0x7f000000 - __float_as_uint(factor(column))); }

 private:
  DEVICE u32 boosted(u32 scales) const { return pair_multiply(scales, boosts); }
};
#endif
