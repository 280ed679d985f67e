// Multiplies tokens by a tile of the weights, one fragment and one group at a time.
//
// A lane is one output. It adds a group's unscaled products one after another, and then their scaled sum to its total.
// So no token's bits depend on another's, nor on which of the loops below took it.
#pragma once
#include <stddef.h>

#include "decoder.h"

// A step is one value of K, or two where an instruction multiplies pairs of bf16.
enum { STEP_K = BF16_DOT ? 2 : 1, QUAD_STEPS = QUAD_K / STEP_K, STEPS = TILE_K / STEP_K };
enum { TILE_FRAGMENTS = TILE_N / FRAGMENT_N };

typedef float Activations[STEPS];  // of one token

// Hardware prefetchers stop at the end of a page, and a burst of prefetches stalls. So each quad fetches its share of
// a later tile.
typedef struct {
  const uint8_t* next;
  int64_t share;
} Prefetch;

INLINE void add_products(int tokens, const float* x, const Columns weights, Columns* sums) {
  UNROLL for (int t = 0; t < tokens; t++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const Floats value = x[t * STEPS] - (Floats){0};
#if BF16_DOT
      sums[t][v] = _mm512_dpbf16_ps(sums[t][v], (__m512bh)weights[v], (__m512bh)value);
#else
      sums[t][v] = multiply_add(weights[v], value, sums[t][v]);
#endif
    }
  }
}

INLINE void add_scaled(int tokens, Columns* sums, const Group* group, Columns* totals) {
  UNROLL for (int t = 0; t < tokens; t++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      totals[t][v] = multiply_add(sums[t][v], group->scales[v], totals[t][v]);
    }
  }
}

// `tokens` is a constant, so that the sums stay in registers. The weights are kept in `decoded`, if there is one.
INLINE void decode_and_multiply(int tokens, const float* x, const Group* group, Prefetch prefetch,
                                Columns* restrict decoded, Columns* totals) {
  Columns sums[TOKENS] = {0};
  const Quad* quad = group->first;
  int step = 0;
  do {
    UNROLL for (size_t byte = 0; byte < sizeof(Quad); byte += CACHE_LINE) __builtin_prefetch(prefetch.next + byte);
    prefetch.next += prefetch.share;
    UNROLL for (int k = 0; k < QUAD_K; k += STEP_K, step++) {
      Columns weights;
      UNROLL for (int v = 0; v < VECTORS; v++) {
        weights[v] = decode(*quad, group, k, v);
        if (decoded) decoded[step][v] = weights[v];
      }
      add_products(tokens, x + step, weights, sums);
    }
  } while (++quad < group->last);
  add_scaled(tokens, sums, group, totals);
}

INLINE void multiply_decoded(const float* x, const Group* group, Columns* decoded, Columns* totals) {
  Columns sums[TOKENS] = {0}, *last = decoded + (group->last - group->first) * QUAD_STEPS;
  do {
    add_products(TOKENS, x++, *decoded, sums);
  } while (++decoded < last);
  add_scaled(TOKENS, sums, group, totals);
}

// The first tokens decode the weights as they go. The others, in whole sets of TOKENS, find them decoded in cache.
INLINE void multiply_tokens(int first_tokens, int64_t m, const float* x, const Group* group, Prefetch prefetch,
                            Columns* totals) {
  if (m == first_tokens) {
    decode_and_multiply(first_tokens, x, group, prefetch, NULL, totals);
    return;
  }
  _Alignas(CACHE_LINE) Columns decoded[STEPS];
  decode_and_multiply(first_tokens, x, group, prefetch, decoded, totals);
  for (int64_t t = first_tokens; t < m; t += TOKENS) multiply_decoded(x + t * STEPS, group, decoded, totals + t);
}

// Inlined in the loop over groups, this would have its totals held in registers that the sums need.
static __attribute__((noinline)) void multiply_group(int64_t m, const float* x, const Group* group, Prefetch prefetch,
                                                     Columns* totals) {
  _Static_assert(TOKENS <= 4, "each remainder needs a branch");
  if (m % TOKENS == 1) {
    multiply_tokens(1, m, x, group, prefetch, totals);
  } else if (m % TOKENS == 2) {
    multiply_tokens(2, m, x, group, prefetch, totals);
  } else if (m % TOKENS == 3) {
    multiply_tokens(3, m, x, group, prefetch, totals);
  } else {
    multiply_tokens(TOKENS, m, x, group, prefetch, totals);
  }
}

// Tile (n, k), by the `m` tokens of `x`. The totals are [TILE_FRAGMENTS][m].
INLINE void multiply_tile(const Weights* w, int64_t n, int64_t k, const uint8_t* later_tile, int64_t m,
                          const Activations* x, Columns* totals) {
  const int quads = QUADS >> __builtin_ctz(w->tile_groups);
  Prefetch prefetch = {later_tile, ceil_div(w->tile_bytes, TILE_FRAGMENTS * QUADS)};
  for (int column = 0; column < TILE_N; column += FRAGMENT_N, totals += m) {
    _Alignas(CACHE_LINE) Quad codes[QUADS];
    load_codes(tile_at(w, n, k), column, codes);
    for (int index = 0; index < w->tile_groups; index++, prefetch.next += quads * prefetch.share) {
      _Alignas(CACHE_LINE) Group group;
      group.first = codes + index * quads, group.last = group.first + quads;
      load_group(w, n, k, index, column, &group);
      multiply_group(m, *x + index * quads * QUAD_STEPS, &group, prefetch, totals);
    }
  }
}
