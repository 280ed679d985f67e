// Float activations times packed integer weights, in the compiler's vector extensions: AVX-512, AVX2, NEON or SSE.
//
// Vectors run along K in the order that the codes are packed in, and native.py puts the activations in that order, so
// decoding needs no shuffle. Four columns are taken at a time. For a few tokens they are decoded in registers, and
// for more into a panel that stays in L1.
// The order of a sum depends on `block_tiles` and `parts`, and on neither the tokens nor the threads.
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, TOKENS = 6 };
#elif defined(__AVX2__)
enum { LANES = 8, TOKENS = 3 };
#elif defined(__aarch64__)
enum { LANES = 4, TOKENS = 6 };
#else
enum { LANES = 4, TOKENS = 2 };
#endif

// formats/packed/layout.py draws a tile. In each of its loads, a pair of columns has 16 words, whose codes alternate
// between the two.
enum { TILE_N = 64, TILE_K = 128, COLUMNS = 4, MAX_BLOCK_TILES = 8, CACHE_LINE = 64 };
enum { LOADS = BITS / 2, PAIR_WORDS = 16, WORD_CODES = 32 / BITS, CODE_BYTES = TILE_N * TILE_K * BITS / 8 };
enum { TILE_VECTORS = TILE_K / LANES, TILE_SCALES = TILE_GROUPS * TILE_N };

typedef float Floats __attribute__((vector_size(LANES * 4), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4), aligned(1)));
typedef float Four __attribute__((vector_size(16), aligned(4)));
static const int32_t LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

typedef struct {
  const float* x;        // [m, k_tiles * TILE_K]
  const uint8_t* tiles;  // [n_tiles, k_tiles, tile_bytes]
  float* sums;           // [parts, m, n_tiles * TILE_N], all zero
  int64_t m, n_tiles, k_tiles, tile_bytes, is_bf16, has_zero_points;
  int64_t task_tiles, block_tiles, parts, threads;  // along N for each task, and along K for each panel
} Arguments;

// A weight is code * scale + offset, exactly.
typedef struct {
  float scales[TILE_SCALES], offsets[TILE_SCALES];
} Affine;

INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// A finite fp16 is the float with the same fields, times the difference between the two exponents' biases.
INLINE float widen(uint32_t half, int is_bf16) {
  return is_bf16 ? from_bits(half << 16) : from_bits((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
}

static void read_affine(const Arguments* a, const uint8_t* tile, Affine* restrict affine) {
  uint16_t scales[TILE_SCALES];
  uint8_t zeros[TILE_SCALES];
  memcpy(scales, tile + CODE_BYTES, sizeof scales);
  memset(zeros, 1 << (BITS - 1), sizeof zeros);
  if (a->has_zero_points) memcpy(zeros, tile + CODE_BYTES + sizeof scales, sizeof zeros);
  for (int i = 0; i < TILE_SCALES; i++) {
    affine->scales[i] = widen(scales[i], a->is_bf16);
    affine->offsets[i] = -affine->scales[i] * zeros[i];
  }
}

// A row of tiles, for four of its columns.
typedef struct {
  const uint8_t *tiles, *next;
  const Affine* affines;
  int64_t tile_bytes, count, column;
} Block;

// A column's value for each lane. Where a load spans two groups, every other pair of words is in the second.
INLINE Floats by_lane(const float* values, int load, int column) {
  const float* own = values + load * TILE_GROUPS / LOADS * TILE_N + column;
  const Floats first = own[0] - (Floats){0};
  if (TILE_GROUPS <= LOADS) return first;
  const Ints is_second = (*(const Ints*)LANE_NUMBERS & 2) > 0;
  return (Floats)(((Ints)first & ~is_second) | ((Ints)(own[TILE_N] - (Floats){0}) & is_second));
}

// Vector `v` of a tile's weights, for column `c` of the block.
INLINE Floats decode(Block block, int tile, int v, int c) {
  const int load = v / (TILE_VECTORS / LOADS), code = v / (PAIR_WORDS / LANES) % (WORD_CODES / 2) * 2 + c % 2;
  const uint8_t* words = block.tiles + tile * block.tile_bytes + load * CODE_BYTES / LOADS;
  const Ints codes = ((const Ints*)(words + (block.column / 2 + c / 2) * PAIR_WORDS * 4))[v % (PAIR_WORDS / LANES)];
  const Floats scale = by_lane(block.affines[tile].scales, load, block.column + c);
  const Floats offset = by_lane(block.affines[tile].offsets, load, block.column + c);
#if defined(__AVX512F__) && BITS == 4 && TILE_GROUPS <= 2
  // A vector holds the weights of all 16 codes, and a look-up ignores an index's upper bits.
  const Floats weights = __builtin_convertvector(*(const Ints*)LANE_NUMBERS, Floats) * scale + offset;
  return _mm512_permutexvar_ps((__m512i)(codes >> code * BITS), weights);
#else
  return __builtin_convertvector(codes >> code * BITS & ((1 << BITS) - 1), Floats) * scale + offset;
#endif
}

// Four columns read a little of each tile, which no hardware prefetcher follows. So fetch as much of the next block.
INLINE void prefetch(Block block, int tile) {
  const uint8_t* ahead = block.next + tile * block.tile_bytes + block.column * block.tile_bytes / TILE_N;
  UNROLL for (int byte = 0; byte <= CODE_BYTES * COLUMNS / TILE_N; byte += CACHE_LINE) {
    __builtin_prefetch(ahead + byte, 0, 2);
  }
}

INLINE void add_products(const Arguments* a, int tokens, const float* x, const Floats* weights,
                         Floats sums[][COLUMNS]) {
  UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int c = 0; c < COLUMNS; c++) {
    sums[t][c] += *(const Floats*)(x + t * a->k_tiles * TILE_K) * weights[c];
  }
}

// Each column's sum over its lanes.
INLINE Four reduce(const Floats* sums) {
  Four folded[COLUMNS] = {0}, total = {0};
  UNROLL for (int c = 0; c < COLUMNS; c++) UNROLL for (int i = 0; i < LANES; i += 4) {
    folded[c] += (Four){sums[c][i], sums[c][i + 1], sums[c][i + 2], sums[c][i + 3]};
  }
  UNROLL for (int i = 0; i < 4; i++) total += (Four){folded[0][i], folded[1][i], folded[2][i], folded[3][i]};
  return total;
}

// Without a panel it decodes the block itself. `tokens` is a constant where this is inlined, to keep sums in registers.
INLINE void multiply(const Arguments* a, int tokens, const float* x, Block block, Floats (*panel)[COLUMNS],
                     float* out) {
  Floats sums[TOKENS][COLUMNS] = {0};
  if (panel) {
    for (int v = 0; v < block.count * TILE_VECTORS; v++) add_products(a, tokens, x + v * LANES, panel[v], sums);
  } else {
    for (int tile = 0; tile < block.count; tile++) {
      prefetch(block, tile);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        Floats weights[COLUMNS];
        UNROLL for (int c = 0; c < COLUMNS; c++) weights[c] = decode(block, tile, v, c);
        add_products(a, tokens, x + tile * TILE_K + v * LANES, weights, sums);
      }
    }
  }
  UNROLL for (int t = 0; t < tokens; t++) * (Four*)(out + t * a->n_tiles * TILE_N) += reduce(sums[t]);
}

static void multiply_through_panel(const Arguments* a, const float* x, Block block, float* out) {
  _Alignas(CACHE_LINE) Floats panel[MAX_BLOCK_TILES * TILE_VECTORS][COLUMNS];
  for (int tile = 0; tile < block.count; tile++) {
    prefetch(block, tile);
    Floats(*restrict own)[COLUMNS] = panel + tile * TILE_VECTORS;
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) own[v][c] = decode(block, tile, v, c);
    }
  }
  int64_t t = 0;
  UNROLL for (int tokens = TOKENS; tokens > 0; tokens--) {
    for (; t + tokens <= a->m; t += tokens) {
      multiply(a, tokens, x + t * a->k_tiles * TILE_K, block, panel, out + t * a->n_tiles * TILE_N);
    }
  }
}

// A row of `count` tiles, by every token.
static void multiply_tiles(const Arguments* a, const float* x, const uint8_t* tiles, const uint8_t* next, int count,
                           float* out) {
  Affine affines[MAX_BLOCK_TILES];
  for (int tile = 0; tile < count; tile++) read_affine(a, tiles + tile * a->tile_bytes, affines + tile);
  for (Block block = {tiles, next, affines, a->tile_bytes, count, 0}; block.column < TILE_N; block.column += COLUMNS) {
    if (a->m == 1) {
      multiply(a, 1, x, block, NULL, out + block.column);
    } else if (a->m == 2) {
      multiply(a, 2, x, block, NULL, out + block.column);
    } else {
      multiply_through_panel(a, x, block, out + block.column);
    }
  }
}

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

void gemm(const Arguments* a) {
  const int64_t steps = (a->k_tiles + a->block_tiles - 1) / a->block_tiles;
  const int64_t n_blocks = (a->n_tiles + a->task_tiles - 1) / a->task_tiles, tasks = n_blocks * a->parts;
#pragma omp parallel for schedule(dynamic) num_threads(a->threads) if (tasks > 1)
  for (int64_t task = 0; task < tasks; task++) {
    const int64_t part = task % a->parts, first = task / a->parts * a->task_tiles;
    const int64_t last = min(first + a->task_tiles, a->n_tiles) - 1, row_bytes = a->k_tiles * a->tile_bytes;
    for (int64_t step = steps * part / a->parts; step < steps * (part + 1) / a->parts; step++) {
      const int64_t k = step * a->block_tiles;
      for (int64_t n = first; n <= last; n++) {  // These share activations, in L2.
        const uint8_t* tiles = a->tiles + n * row_bytes + k * a->tile_bytes;
        const uint8_t* next =
            tiles + (n < last ? row_bytes : a->block_tiles * a->tile_bytes - (last - first) * row_bytes);
        float* out = a->sums + (part * a->m * a->n_tiles + n) * TILE_N;
        multiply_tiles(a, a->x + k * TILE_K, tiles, next, min(a->block_tiles, a->k_tiles - k), out);
      }
    }
  }
}
