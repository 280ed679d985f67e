// out = x @ weights.T + addends, for packed weights, on OpenMP's threads.
//
// The order of a sum depends on `parts` alone: not on the block sizes, the tokens or the threads.
#include <stdbool.h>
#include <stdlib.h>

#include "matrix.h"
#include "micro_kernel.h"

enum { TASKS_A_THREAD = 4 };
// One token is through a tile sooner than memory answers.
enum { PREFETCH_TILES = 2 };
// Tiles times tokens. Less work than this is over in microseconds, and each wait for other threads risks a time slice.
enum { MIN_READS_FOR_THREADS = 256, MIN_PRODUCTS_FOR_THREADS = 32 };

// native.py fills this as an array of 64-bit integers.
typedef struct {
  Weights weights;
  int64_t m, n, k, block_m, block_n, block_k, parts, threads, addend_count;
  Matrix x, out, addends[];
} Arguments;

// A block of tokens. Its scratch has their rows innermost, as a fragment takes them.
typedef struct {
  int64_t first_row, m, n_tiles, k_tiles, task_tiles;
  Activations* x;   // [k_tiles][m]
  Columns* totals;  // [parts][n_tiles * TILE_FRAGMENTS][m]
} Block;

// Puts K in the order of the codes, which moves pairs of values within an MMA.
static void read_activations(const Arguments* a, const Block* b, int64_t k_tile) {
  enum { PAIR_STEPS = 2 / STEP_K, MMA_PAIRS = MMA_K / 2 };
  for (int64_t t = 0, row = b->first_row; t < b->m; t++, row++) {
    Activations in_order;
    for (int64_t i = 0, k = k_tile * TILE_K; i < TILE_K; i += LANES, k += LANES) {
      if (BF16_DOT) {
        *(Halves*)(in_order + i / 2) = __builtin_convertvector(load_bits(&a->x, row, k, a->k - k), Halves);
      } else {
        *(Floats*)(in_order + i) = load(&a->x, row, k, a->k - k);
      }
    }
    for (int first = 0; first < TILE_K / 2; first += MMA_PAIRS) {
      UNROLL for (int i = 0; i < MMA_PAIRS; i++) {
        const float* pair = in_order + (first + i % 2 * MMA_QUADS + i / 2) * PAIR_STEPS;
        memcpy(b->x[k_tile * b->m + t] + (first + i) * PAIR_STEPS, pair, PAIR_STEPS * sizeof(float));
      }
    }
  }
}

// One thread's task: up to block_n columns by one part of K. They share block_m by block_k activations at a time,
// in cache. Fewer tokens go further along K, since weights stream fastest in the order that they are stored in.
static void multiply_part(const Arguments* a, const Block* b, int64_t first_n, int64_t last_n, int64_t part) {
  const Weights* w = &a->weights;
  const int64_t tile_totals = TILE_FRAGMENTS * b->m;
  const int64_t part_end = b->k_tiles * (part + 1) / a->parts, depth = a->block_m / b->m * a->block_k / TILE_K;
  Columns* totals = b->totals + part * b->n_tiles * tile_totals;
  memset(totals + first_n * tile_totals, 0, (last_n - first_n) * tile_totals * sizeof(Columns));
  for (int64_t first_k = b->k_tiles * part / a->parts, last_k; first_k < part_end; first_k = last_k) {
    last_k = min(first_k + depth, part_end);
    for (int64_t n = first_n; n < last_n; n++) {
      const uint8_t* next_row = n + 1 < last_n ? tile_at(w, n + 1, first_k) : tile_at(w, first_n, last_k);
      for (int64_t k = first_k; k < last_k; k++) {
        const int64_t past_end = k + PREFETCH_TILES - last_k;
        const uint8_t* ahead = past_end < 0 ? tile_at(w, n, k + PREFETCH_TILES) : next_row + past_end * w->tile_bytes;
        multiply_tile(w, n, k, ahead, b->m, b->x + k * b->m, totals + n * tile_totals);
      }
    }
  }
}

// Adds the parts and then the addends, and rounds once.
static void write_outputs(const Arguments* a, const Block* b, int64_t first_n, int64_t last_n) {
  const Words interleaved = lane_numbers() / 2 + lane_numbers() % 2 * LANES;
  for (int64_t t = 0, row = b->first_row; t < b->m; t++, row++) {
    for (int64_t n = first_n * TILE_N; n < min(last_n * TILE_N, a->n); n += LANES) {
      const int64_t fragment = n / FRAGMENT_N, v = n / LANES % VECTORS;
      Floats sum = {0};
      for (int64_t part = 0; part < a->parts; part++) {
        const Floats* pairs = b->totals[(part * b->n_tiles * TILE_FRAGMENTS + fragment) * b->m + t] + v / 2 * 2;
        sum += (Floats)shuffle((Words)pairs[0], (Words)pairs[1], interleaved + (uint32_t)(v % 2 * LANES / 2));
      }
      for (int i = 0; i < a->addend_count; i++) sum += load(&a->addends[i], row, n, a->n - n);
      store(&a->out, row, n, a->n - n, sum);
    }
  }
}

static void multiply_block(const Arguments* a, const Block* b) {
  const bool shares_reads = b->m * b->k_tiles >= MIN_READS_FOR_THREADS;
  const bool shares_products = b->m * b->n_tiles * b->k_tiles >= MIN_PRODUCTS_FOR_THREADS;
#pragma omp parallel for num_threads(a->threads) if (shares_reads)
  for (int64_t k = 0; k < b->k_tiles; k++) read_activations(a, b, k);
#pragma omp parallel num_threads(a->threads) if (shares_products)
  {
#pragma omp for collapse(2) schedule(dynamic) nowait
    for (int64_t n = 0; n < b->n_tiles; n += b->task_tiles) {
      for (int64_t part = 0; part < a->parts; part++) {
        const int64_t last_n = min(n + b->task_tiles, b->n_tiles);
        multiply_part(a, b, n, last_n, part);
        if (a->parts == 1) write_outputs(a, b, n, last_n);
      }
    }
    if (a->parts > 1) {
#pragma omp barrier
#pragma omp for nowait
      for (int64_t n = 0; n < b->n_tiles; n++) write_outputs(a, b, n, n + 1);
    }
  }
}

// False if there is no memory for the scratch.
bool gemm(const Arguments* a) {
  if (!a->m) return true;
  const int64_t n_tiles = ceil_div(a->n, TILE_N), k_tiles = ceil_div(a->k, TILE_K), rows = min(a->m, a->block_m);
  // A table serves any number of threads, so blocks shrink until each has a few tasks to even out their speeds.
  const int64_t tasks = a->threads > 1 ? a->threads * TASKS_A_THREAD : 1;
  const int64_t task_tiles = min(a->block_n / TILE_N, ceil_div(n_tiles * a->parts, tasks));
  const size_t row_bytes = k_tiles * sizeof(Activations) + a->parts * n_tiles * TILE_FRAGMENTS * sizeof(Columns);
  Activations* x = aligned_alloc(CACHE_LINE, rows * row_bytes);
  if (!x) return false;
  for (int64_t row = 0; row < a->m; row += rows) {
    const Block block = {row, min(rows, a->m - row), n_tiles, k_tiles, task_tiles, x, (Columns*)(x + rows * k_tiles)};
    multiply_block(a, &block);
  }
  free(x);
  return true;
}
