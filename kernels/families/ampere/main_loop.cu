// out[M, N] = x[M, K] * w[N, K]^T on sm_80 and later, for any operation.
//
// Weights are mma.sync's first operand, as on Hopper. Every thread helps to fill the pipeline's stages by cp.async,
// and each warp multiplies 16 columns from each of N_FRAGMENTS weight tiles by all BLOCK_M tokens.
//
// The operation names four types in components.cuh: Decoder, Mma, Epilogue and ProblemVisitor.
#include "components.cuh"
#include "gains.cuh"
#include "gathered_rows.cuh"
#include "row_scales.cuh"
#include "shared_tile.cuh"
#include "stream_k.cuh"
#include "tile_pairs.cuh"

constexpr int TILE_N = Decoder::TILE_N, TILE_BYTES = Decoder::TILE_BYTES, N_TILES = BLOCK_N / TILE_N;
constexpr int TILE_MMAS = Decoder::TILE_K / Mma::K;
constexpr int TOKEN_HALVES = TILE_MMAS * 16;  // Activations of any type are moved as if they held 16-bit values.

#if GATHERS
using Activations = GatheredRows;
#else
using Activations = Matrix;
#endif
using Weights = Decoder::Weights;
using Arguments = ProblemVisitor<Activations, Weights, Epilogue, StreamKScheduler>;
using Tokens = SharedTile<BLOCK_M, TOKEN_HALVES, TRANSPOSED_X>;

constexpr int STAGE_BYTES = Tokens::BYTES + N_TILES * TILE_BYTES;

struct Stage {
  u32 memory;
  int index;

  DEVICE Tokens tokens() const { return {memory + index * Tokens::BYTES}; }
  DEVICE u32 weights(int n_tile) const {
    return memory + STAGES * Tokens::BYTES + (index * N_TILES + n_tile) * TILE_BYTES;
  }
  DEVICE void advance() { index = index == STAGES - 1 ? 0 : index + 1; }
};

DEVICE void copy_tile(u32 target, const char* packed) {
  constexpr int BYTES_AT_ONCE = THREADS * CHUNK_BYTES;
  UNROLL for (int base = 0; base < TILE_BYTES; base += BYTES_AT_ONCE) {
    const u32 offset = base + threadIdx.x * CHUNK_BYTES;
    if (base + BYTES_AT_ONCE <= TILE_BYTES || offset < TILE_BYTES) copy_async(target + offset, packed + offset);
  }
}

DEVICE void load(const Activations& x, const Weights& w, const Epilogue& out, const WorkTile& work, int step,
                 Stage stage) {
  UNROLL for (int n = 0; n < N_TILES; n++) copy_tile(stage.weights(n), w.tile(work.column / TILE_N + n, step));
#if GATHERS
  const auto place = [&](u32 line, int segment, u32 chunk) { return stage.tokens().at(line, segment * 8 + chunk); };
  x.copy<TOKEN_HALVES / 64, THREADS>(work.token, out.m, step * TOKEN_HALVES * 2, threadIdx.x, place);
#else
  stage.tokens().fill(x, work.token, step * TOKEN_HALVES);
#endif
}

DEVICE void multiply(Accumulator& sums, Gains<Decoder>& gains, Stage stage, int warp) {
  Decoder decoders[N_FRAGMENTS];
  UNROLL for (int s = 0; s < N_FRAGMENTS; s++) {
    const WeightShare share(warp / 4 * N_FRAGMENTS + s, warp % 4);
    decoders[s].load(stage.weights(share.n_tile), share.thread);
  }
  if (!gains.suit(decoders)) gains.adjust(decoders, sums);

  UNROLL for (int mma = 0; mma < TILE_MMAS; mma += 2) {  // One ldmatrix feeds two MMAs.
    u32 a[2][N_FRAGMENTS][4];
    UNROLL for (int s = 0; s < N_FRAGMENTS; s++) {
      UNROLL for (int i = 0; i < 2; i++) gains.decode(decoders, s, mma + i, a[i][s]);
    }
    UNROLL for (int p = 0; p < M_FRAGMENTS; p++) {
      u32 b[4];
      stage.tokens().load(p, mma * 2 + lane_id() / 8, b);
      UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int s = 0; s < N_FRAGMENTS; s++) Mma::run(sums.values[s] + p * 4, a[i][s], b + i * 2);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) char memory[];
  const int warp = warp_id();
  const u32 storage = shared_address(memory) + STAGES * STAGE_BYTES;
  args.prepare(storage);

  args.for_each(storage, [&](const WorkTile& work, const Activations& x, const Weights& w, const Epilogue& out) {
    Stage filling = {shared_address(memory), 0}, reading = filling;
    const auto fill = [&](int step) {
      if (step < work.last) load(x, w, out, work, step, filling);
      commit_copies();
      filling.advance();
    };
    __syncthreads();  // The last work tile's stages have been read.
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ahead++) fill(work.first + ahead);

    const int column = work.column + warp / 4 * N_FRAGMENTS * TILE_N + warp % 4 * 16;
    Accumulator sums;
    sums.start(out, work.token, column, work.first == 0);
    const RowScales row_scales(sums, w, work, column);
    Gains<Decoder> gains(sums);
#pragma unroll 1
    for (int step = work.first; step < work.last; step++, reading.advance()) {
      wait_copies<STAGES - 2>();
      __syncthreads();
      fill(step + STAGES - 1);
      multiply(sums, gains, reading, warp);
    }
    gains.remove(sums);
    row_scales.apply(sums);
    if (work.split_tile < 0 || PartialSums(args.scratch, args.scheduler, work.split_tile, warp).complete(sums))
      sums.store(out, work.token, column);
  });
}
