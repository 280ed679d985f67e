// A decoder may need fewer instructions if it can give each column's weights times a power of two, its gain. The sums
// then carry the same gain until the end, so they lose no bit by it.
#pragma once
#include "accumulator.cuh"

template <typename Decoder, bool = Decoder::HAS_GAIN>
struct Gains {
  DEVICE Gains(Accumulator&) {}
  DEVICE void decode(const Decoder (&decoders)[N_FRAGMENTS], int n, int mma, u32 (&a)[4]) const {
    decoders[n].decode(mma, a);
  }
  DEVICE bool suit(const Decoder (&)[N_FRAGMENTS]) const { return true; }
  DEVICE void adjust(const Decoder (&)[N_FRAGMENTS], Accumulator&) {}
  DEVICE void remove(Accumulator&) const {}
};

template <typename Decoder>
class Gains<Decoder, true> {
  typename Decoder::Gain gains[N_FRAGMENTS];

 public:
  DEVICE Gains(Accumulator& sums) {
    sums.scale([&](int n, int column) { return gains[n].factor(column); });
  }

  DEVICE void decode(const Decoder (&decoders)[N_FRAGMENTS], int n, int mma, u32 (&a)[4]) const {
    decoders[n].decode(mma, gains[n], a);
  }

  // Whether the whole warp decodes these tiles exactly. If not, finish the MMAs in flight and `adjust`.
  DEVICE bool suit(const Decoder (&decoders)[N_FRAGMENTS]) const {
    bool suited = true;
    UNROLL for (int n = 0; n < N_FRAGMENTS; n++) suited &= decoders[n].suits(gains[n]);
    return Decoder::Gain::IS_FIXED || __all_sync(ALL_LANES, suited);
  }

  DEVICE void adjust(const Decoder (&decoders)[N_FRAGMENTS], Accumulator& sums) {
    const Gains old = *this;
    UNROLL for (int n = 0; n < N_FRAGMENTS; n++) gains[n] = decoders[n].best_gain();
    sums.scale([&](int n, int column) { return gains[n].factor(column) * old.gains[n].inverse(column); });
  }

  DEVICE void remove(Accumulator& sums) const {
    sums.scale([&](int n, int column) { return gains[n].inverse(column); });
  }
};
