// out[M, N] = x[M, K] * dequantise(w[N, K])^T + bias on sm_80 and later.
//
// Weights are mma.sync's first operand, as in hopper.cu. Every thread helps to fill a ring of stages by
// cp.async, and each warp multiplies one strip from each of STRIPS weight tiles by all BLOCK_M tokens.
#include "sm80.cuh"
#include "stream_k.cuh"
#include "tile.cuh"

constexpr int N_TILES = BLOCK_N / TILE_N;
constexpr int CHUNK_BYTES = 16, CHUNK_VALUES = 8, ROW_CHUNKS = TILE_K / CHUNK_VALUES, ROW_BYTES = TILE_K * 2;
constexpr int X_STAGE_BYTES = BLOCK_M * ROW_BYTES, W_STAGE_BYTES = N_TILES * TILE_BYTES;
static_assert(BLOCK_K == TILE_K);

struct Activations {
  const u16* values;
  u64 stride, k;
};

struct Arguments {
  Activations x;
  void* scratch;
  Weights w;
  Output out;
  StreamSchedule schedule;
};

struct Stage {
  u32 memory;
  int index;

  // The swizzle spreads the eight rows of an ldmatrix over all the banks.
  DEVICE u32 activations(int row, int chunk) const {
    return memory + index * X_STAGE_BYTES + row * ROW_BYTES + (chunk ^ row % 8) * CHUNK_BYTES;
  }
  DEVICE u32 weights(int n_tile) const {
    return memory + STAGES * X_STAGE_BYTES + index * W_STAGE_BYTES + n_tile * TILE_BYTES;
  }
  DEVICE void advance() { index = index == STAGES - 1 ? 0 : index + 1; }
};

// Calls `copy` on this thread's share of COUNT chunks.
template <int COUNT, typename Copy>
DEVICE void share_chunks(Copy copy) {
  UNROLL for (int base = 0; base < COUNT; base += THREADS) {
    if (base + THREADS <= COUNT || base + threadIdx.x < COUNT) copy(base + threadIdx.x);
  }
}

DEVICE void load(const Arguments& args, const Segment& segment, int step, Stage stage) {
  UNROLL for (int n = 0; n < N_TILES; n++) {
    const char* tile = args.w.tile(segment.column / TILE_N + n, step);
    share_chunks<TILE_BYTES / CHUNK_BYTES>(
        [&](u32 i) { copy_async(stage.weights(n) + i * CHUNK_BYTES, tile + i * CHUNK_BYTES); });
  }
  const int chunk = threadIdx.x % ROW_CHUNKS, k = step * TILE_K + chunk * CHUNK_VALUES;
  const int bytes = max(0, min(CHUNK_BYTES, ((int)args.x.k - k) * 2));
  share_chunks<BLOCK_M * ROW_CHUNKS>([&](u32 i) {
    const int row = i / ROW_CHUNKS, token = segment.token + row;
    const u16* source = args.x.values + min(token, args.out.m - 1) * args.x.stride + (bytes ? k : 0);
    copy_async_padded(stage.activations(row, chunk), source, token < args.out.m ? bytes : 0);
  });
}

DEVICE void multiply(Accumulator& sums, Stage stage, int warp) {
  Strip strips[STRIPS];
  UNROLL for (int s = 0; s < STRIPS; s++) strips[s].load(stage.weights(warp / 4 * STRIPS + s), warp % 4);

  UNROLL for (int mma = 0; mma < TILE_MMAS; mma += 2) {  // One ldmatrix feeds two MMAs.
    u32 a[2][STRIPS][4];
    UNROLL for (int s = 0; s < STRIPS; s++) {
      UNROLL for (int i = 0; i < 2; i++) strips[s].dequantise(mma + i, a[i][s]);
    }
    UNROLL for (int p = 0; p < PATCHES; p++) {
      u32 b[4];
      load_matrices(stage.activations(lane_id() % 8, mma * 2 + lane_id() / 8) + p * 8 * ROW_BYTES, b);
      UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int s = 0; s < STRIPS; s++) mma_16x8x16(sums.strips[s] + p * 4, a[i][s], b + i * 2);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) char memory[];
  const int warp = warp_id();

  args.schedule.for_each([&](const Segment& segment) {
    Stage filling = {shared_address(memory), 0}, reading = filling;
    const auto fill = [&](int step) {
      if (step < segment.last) load(args, segment, step, filling);
      commit_copies();
      filling.advance();
    };
    __syncthreads();  // The last segment's stages have been read.
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ahead++) fill(segment.first + ahead);

    const int column = segment.column + warp / 4 * STRIPS * TILE_N + warp % 4 * 16;
    Accumulator sums;
    sums.start(args.out, column, segment.first == 0);
#pragma unroll 1
    for (int step = segment.first; step < segment.last; step++, reading.advance()) {
      wait_copies<STAGES - 2>();
      __syncthreads();
      fill(step + STAGES - 1);
      multiply(sums, reading, warp);
    }
    if (segment.split_tile < 0 || PartialSums(args.scratch, args.schedule, segment.split_tile, warp).complete(sums))
      sums.store(args.out, segment.token, column);
  });
}
