// Writes some rows of packed tiles as a 16-bit matrix. A block takes one tile, and a warp 16 of its rows.
//
// A decoder gives a lane two values at a time, so the rows are gathered in shared memory and leave it whole.
#include "components.cuh"
#include "sm80.cuh"

constexpr int CHUNK_BYTES = 16, ROW_BYTES = Decoder::TILE_K * 2, ROW_CHUNKS = ROW_BYTES / CHUNK_BYTES;
constexpr int PITCH = ROW_BYTES + CHUNK_BYTES;  // A fragment's eight rows then fall in different banks.
static_assert(Decoder::COLUMN_GAP == 1, "an MMA's rows i and i + 8 are taken for neighbouring rows of the weights");

struct Arguments {
  Decoder::Weights w;
  char* panel;  // [n_tiles * 64, k_tiles * 128]
};

DEVICE u32 scaled(u32 pair, float scale) { return round_to_pair(widen(pair) * scale, widen(pair >> 16) * scale); }

extern "C" __global__ void __launch_bounds__(THREADS) gemmtune_dequantize(const Arguments args) {
  extern __shared__ __align__(128) char memory[];
  const int n_tile = blockIdx.x / args.w.k_tiles, k_tile = blockIdx.x % args.w.k_tiles;
  const int warp = warp_id(), lane = lane_id();
  const u32 tile = shared_address(memory), rows = tile + Decoder::TILE_BYTES + warp * 16 * PITCH;

  for (int offset = threadIdx.x * CHUNK_BYTES; offset < Decoder::TILE_BYTES; offset += THREADS * CHUNK_BYTES)
    copy_async(tile + offset, args.w.tile(n_tile, k_tile) + offset);
  commit_copies();
  float row_scales[2];
  UNROLL for (int i = 0; i < 2; i++) {
    row_scales[i] = ROW_SCALES ? __ldg(args.w.row_scales(n_tile) + warp * 16 + lane / 4 * 2 + i) : 1;
  }
  wait_copies<0>();
  __syncthreads();

  Decoder decoder;
  decoder.load(tile, threadIdx.x);
  UNROLL for (int mma = 0; mma < Decoder::TILE_K / 16; mma++) {
    u32 a[4];
    decoder.decode(mma, a);
    UNROLL for (int i = 0; i < 4; i++) {
      const int mma_row = lane / 4 + i % 2 * 8, k = mma * 16 + i / 2 * 8 + lane % 4 * 2;
      store_shared(rows + mma_row * PITCH + k * 2, ROW_SCALES ? scaled(a[i], row_scales[i % 2]) : a[i]);
    }
  }
  __syncwarp();

  UNROLL for (int base = 0; base < 16 * ROW_CHUNKS; base += 32) {
    const int mma_row = (base + lane) / ROW_CHUNKS, offset = lane % ROW_CHUNKS * CHUNK_BYTES;
    const u64 row = n_tile * Decoder::TILE_N + warp * 16 + mma_row % 8 * 2 + mma_row / 8;
    *(float4*)(args.panel + (row * args.w.k_tiles + k_tile) * ROW_BYTES + offset) =
        load_shared_float4(rows + mma_row * PITCH + offset);
  }
}
