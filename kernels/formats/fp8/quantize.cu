// Rounds each token's activations to E4M3, with its largest value at 448. A block takes one token. rows.py draws them.
#include "ptx.cuh"

constexpr int CHUNK = 16, LINE_BYTES = 128, PAIRS = CHUNK / 2, WARPS = THREADS / 32;
constexpr float LARGEST_E4M3 = 448, MIN_LARGEST = 0x1p-40f;  // as in rows.py

struct Arguments {
  const u16* x;
  char* rows;
  i64 x_stride, row_bytes;
  int k;
};

// Zeros stand for what lies past K.
DEVICE void load_chunk(const u16* x, int first, int k, u32 (&pairs)[PAIRS]) {
  if (first + CHUNK <= k) {
    UNROLL for (int i = 0; i < 2; i++)((int4*)pairs)[i] = __ldg((const int4*)(x + first) + i);
  } else {
    const auto value = [&](int i) -> u32 { return first + i < k ? __ldg(x + first + i) : 0; };
    UNROLL for (int i = 0; i < PAIRS; i++) pairs[i] = value(2 * i) | value(2 * i + 1) << 16;
  }
}

// Without their signs, floats compare as their bits do.
DEVICE float largest_magnitude(const u16* x, int k, u32 memory) {
  u32 largest = 0;
#pragma unroll 2
  for (int first = threadIdx.x * CHUNK; first < k; first += THREADS * CHUNK) {
    alignas(16) u32 pairs[PAIRS];
    load_chunk(x, first, k, pairs);
    UNROLL for (int i = 0; i < PAIRS; i++) largest = max(largest, max(pairs[i] & 0x7fff, pairs[i] >> 16 & 0x7fff));
  }
  store_shared(memory + threadIdx.x / 32 * 4, __reduce_max_sync(ALL_LANES, largest));
  __syncthreads();
  return widen(__reduce_max_sync(ALL_LANES, load_shared_u32(memory + lane_id() % WARPS * 4)));
}

extern "C" __global__ void __launch_bounds__(THREADS) gemmtune_quantize(const Arguments args) {
  extern __shared__ char memory[];
  const u16* x = args.x + blockIdx.x * args.x_stride;
  char* row = args.rows + blockIdx.x * args.row_bytes;
  const float found = largest_magnitude(x, args.k, shared_address(memory));
  const float largest = found > MIN_LARGEST ? found : MIN_LARGEST, factor = LARGEST_E4M3 / largest;
  if (threadIdx.x == 0) *(float*)(row + args.row_bytes - LINE_BYTES) = largest / LARGEST_E4M3;

#pragma unroll 2
  for (int first = threadIdx.x * CHUNK; first < args.k; first += THREADS * CHUNK) {
    alignas(16) u32 pairs[PAIRS], words[4];
    load_chunk(x, first, args.k, pairs);
    UNROLL for (int quad = 0; quad < 4; quad++) {
      const auto bytes = [&](int shift) {
        return round_to_e4m3_pair(widen(pairs[quad] >> shift) * factor, widen(pairs[quad + 4] >> shift) * factor);
      };
      words[quad] = bytes(0) | bytes(16) << 16;
    }
    *(int4*)(row + first) = *(const int4*)words;
  }
}
