// out[M, N] = x[M, K] * w[N, K]^T on sm_80 and later, for any operation.
//
// Weights are mma.sync's first operand, as in hopper.cu. Every thread helps to fill a ring of stages by
// cp.async, and each warp multiplies one strip from each of STRIPS weight tiles by all BLOCK_M tokens.
#include "operation.cuh"
#include "panel.cuh"
#include "stream_k.cuh"

using Arguments = Products<Matrix, StreamSchedule>;
using Tokens = Panel<BLOCK_M, TILE_K, TRANSPOSED_X>;

constexpr int N_TILES = BLOCK_N / TILE_N;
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

DEVICE void load(const Matrix& x, const Weights& w, const Segment& segment, int step, Stage stage) {
  UNROLL for (int n = 0; n < N_TILES; n++) copy_tile(stage.weights(n), w.tile(segment.column / TILE_N + n, step));
  stage.tokens().fill(x, segment.token, step * TILE_K);
}

DEVICE void multiply(Accumulator& sums, Stage stage, int warp) {
  Strip strips[STRIPS];
  UNROLL for (int s = 0; s < STRIPS; s++) strips[s].load(stage.weights(warp / 4 * STRIPS + s), warp % 4);

  UNROLL for (int mma = 0; mma < TILE_MMAS; mma += 2) {  // One ldmatrix feeds two MMAs.
    u32 a[2][STRIPS][4];
    UNROLL for (int s = 0; s < STRIPS; s++) { UNROLL for (int i = 0; i < 2; i++) strips[s].operand(mma + i, a[i][s]); }
    UNROLL for (int p = 0; p < PATCHES; p++) {
      u32 b[4];
      stage.tokens().load(p, mma * 2 + lane_id() / 8, b);
      UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int s = 0; s < STRIPS; s++) multiply_add(sums.strips[s] + p * 4, a[i][s], b + i * 2);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) char memory[];
  const int warp = warp_id();
  const u32 notes = shared_address(memory) + STAGES * STAGE_BYTES;
  args.take_notes(notes);

  args.for_each(notes, [&](const Segment& segment, const Matrix& x, const Weights& w, const Output& out) {
    Stage filling = {shared_address(memory), 0}, reading = filling;
    const auto fill = [&](int step) {
      if (step < segment.last) load(x, w, segment, step, filling);
      commit_copies();
      filling.advance();
    };
    __syncthreads();  // The last segment's stages have been read.
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ahead++) fill(segment.first + ahead);

    const int column = segment.column + warp / 4 * STRIPS * TILE_N + warp % 4 * 16;
    Accumulator sums;
    sums.start(out, segment.token, column, segment.first == 0);
#pragma unroll 1
    for (int step = segment.first; step < segment.last; step++, reading.advance()) {
      wait_copies<STAGES - 2>();
      __syncthreads();
      fill(step + STAGES - 1);
      multiply(sums, reading, warp);
    }
    if (segment.split_tile < 0 || PartialSums(args.scratch, args.schedule, segment.split_tile, warp).complete(sums))
      sums.store(out, segment.token, column);
  });
}
