// One warpgroup's chain of MMAs on E4M3. half_wgmma.cuh has the same members.
//
// The tensor cores keep only about 14 bits of such sums. So each group of K is summed from zero, and then multiplied
// by its weights' scale and added to the total in fp32, which keeps the error from growing with K.
#pragma once
#include "fragment.cuh"
#include "gathered_rows.cuh"
#include "sm90.cuh"

// A token's scale, in rows that formats/fp8/rows.py has laid out.
DEVICE float token_scale(const char* rows, i64 row_bytes, int row) {
  return __ldg((const float*)(rows + (row + 1) * row_bytes - 128));
}

struct Fp8Rows : TensorMap {
  const char* rows;
  i64 row_bytes;
  int count;

  DEVICE float scale(int row) const { return token_scale(rows, row_bytes, min(row, count - 1)); }
};

struct GatheredFp8Rows : GatheredRows {
  DEVICE float scale(int row) const { return token_scale(values, stride, __ldg(rows + min(row, count - 1))); }
};

// The decoder gives unscaled weights, and a `scale(mma, column)` that holds for GROUP_K values of K.
template <typename Decoder>
class Fp8Wgmma {
  static constexpr int GROUP_MMAS = Decoder::GROUP_K / 32, SUMS = BLOCK_M / 2;
  static constexpr int GROUP_TILES = (Decoder::GROUP_K + Decoder::TILE_K - 1) / Decoder::TILE_K;

  u32 tiles = -1;  // before the present one
  float (&totals)[N_FRAGMENTS][SUMS];
  float sums[N_FRAGMENTS][SUMS] = {}, scales[N_FRAGMENTS][2] = {};  // of the group that the tensor cores have

 public:
  using Activations = Fp8Rows;
  using Gathered = GatheredFp8Rows;
  using Sum = float;
  using Fragment = float4;
  static constexpr int K = 32, BATCH = GROUP_MMAS > 1 ? 2 : 1;

  // Divides what the totals start from, so that no reduction and no epilogue need know of the tokens' scales.
  template <typename Rows>
  DEVICE Fp8Wgmma(float (&totals)[N_FRAGMENTS][SUMS], const Rows& x, int token) : totals(totals) {
    scale_tokens([&](int row) { return reciprocal(x.scale(token + row)); });
  }

  DEVICE void prepare(const Decoder (&decoders)[N_FRAGMENTS], int mma) {
    tiles += mma == 0;
    if (!starts_group(mma)) return;
    add_group();
    UNROLL for (int i = 0; i < N_FRAGMENTS * 2; i++) scales[i / 2][i % 2] = decoders[i / 2].scale(mma, i % 2);
    pin(totals);
  }
  DEVICE void run(int fragment, int mma, const u32 (&a)[4], u64 b) {
    wgmma_e4m3(sums[fragment], a, b, !starts_group(mma));
  }

  template <typename Rows>
  DEVICE void finish(const Rows& x, int token) {
    add_group();
    scale_tokens([&](int row) { return x.scale(token + row); });
  }

 private:
  DEVICE bool starts_group(int mma) const { return mma % GROUP_MMAS == 0 && tiles % GROUP_TILES == 0; }

  DEVICE void add_group() {
    wgmma_wait<0>();
    pin(sums);
    UNROLL for (int n = 0; n < N_FRAGMENTS; n++) {
      UNROLL for (int i = 0; i < SUMS; i++) totals[n][i] = __fmaf_rn(sums[n][i], scales[n][i / 2 % 2], totals[n][i]);
    }
  }

  // Each lane fetches a few tokens' factors for the whole warp.
  template <typename Factor>
  DEVICE void scale_tokens(Factor factor) {
    constexpr int SHARE = (BLOCK_M + 31) / 32;
    float fetched[SHARE];
    UNROLL for (int i = 0; i < SHARE; i++) fetched[i] = factor(i * 32 + lane_id());
    UNROLL for (int i = 0; i < SUMS / 2; i++) {
      const float own = __shfl_sync(ALL_LANES, fetched[i / 8], i / 2 % 4 * 8 + lane_id() % 4 * 2 + i % 2);
      UNROLL for (int n = 0; n < N_FRAGMENTS; n++) {
        UNROLL for (int column = 0; column < 2; column++) totals[n][i / 2 * 4 + column * 2 + i % 2] *= own;
      }
    }
  }
};
