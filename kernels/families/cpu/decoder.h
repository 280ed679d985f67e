// Decodes packed weights into vectors that run along N. formats/packed/layout.py draws a tile and names its axes, and
// macros.py says what a weight format defines.
//
// A fragment is FRAGMENT_N columns of a tile. A word of codes holds both columns of a pair, so a fragment's vectors
// alternate: the even columns of LANES pairs, and then their odd columns. K is taken in the order of the words, as
// [mma][quad][far k][next k].
#pragma once
#include "matrix.h"

enum { TILE_N = 64, TILE_K = 128, CODE_BYTES = TILE_N * TILE_K * BITS / 8, FRAGMENT_N = VECTORS * LANES };
enum { MMA_K = 16, MMA_QUADS = 4, QUAD_K = 4, QUADS = TILE_K / QUAD_K, QUAD_WORDS = BITS / 4, WORD_CODES = 32 / BITS };
enum { THREAD_WORDS = 4, PAIR_WORDS = MMA_QUADS * THREAD_WORDS, LOAD_WORDS = TILE_N / 2 * PAIR_WORDS };

typedef struct {
  const uint8_t* data;
  int64_t row_bytes, tile_bytes, tile_groups, scale_type;  // A row is one of tiles.
} Weights;

typedef Floats Columns[VECTORS];
typedef Words Quad[VECTORS / 2][QUAD_WORDS];  // the codes at QUAD_K values of K

// The part of a fragment that has one scale for each column.
typedef struct {
  Columns scales;
  Words zeros[VECTORS];
  const Quad *first, *last;
} Group;

INLINE const uint8_t* tile_at(const Weights* w, int64_t n, int64_t k) {
  return w->data + n * w->row_bytes + k * w->tile_bytes;
}

// Transposes the words, so that each lane has a pair of columns.
INLINE void load_codes(const uint8_t* tile, int column, Quad* restrict quads) {
  for (int load = 0; load < BITS / 2; load++, quads += PAIR_WORDS / QUAD_WORDS) {
    for (int v = 0; v < VECTORS / 2; v++) {
      UNROLL for (int first = 0; first < PAIR_WORDS; first += LANES) {
        const uint32_t* words =
            (const uint32_t*)tile + load * LOAD_WORDS + (column / 2 + v * LANES) * PAIR_WORDS + first;
        Words rows[LANES];
        UNROLL for (int pair = 0; pair < LANES; pair++) rows[pair] = *(const Words*)(words + pair * PAIR_WORDS);
        transpose(rows);
        UNROLL for (int i = 0; i < LANES; i++) {
          const int quad = (first + i) / THREAD_WORDS, mma = i % THREAD_WORDS / QUAD_WORDS;
          quads[mma * MMA_QUADS + quad][v][i % QUAD_WORDS] = rows[i];
        }
      }
    }
  }
}

#ifdef SCALE_WORDS
// A byte is an unsigned float that multiplies its row's scale. It may lie outside float32's range where their product
// does not, so half of its exponent is applied apart.
INLINE Floats load_scales(const Weights* w, int64_t n, const uint8_t* tile, int group, int column, int odd) {
  const Words* stored = (const Words*)(tile + CODE_BYTES + column / 2 * SCALE_WORDS * 4);
  const Words* row_scales = (const Words*)(tile_at(w, n + 1, 0) - (TILE_N - column) * 4);
  const Words bytes = deinterleave(stored, SCALE_WORDS, group / 2) >> (group % 2 * 2 + odd) * 8 & 0xff;
  const Words half = bytes >> (SCALE_MANTISSA + 1) << 23, rest = (bytes << (23 - SCALE_MANTISSA)) - half;
  const Floats first = (Floats)(half + ((127 + SCALE_EXPONENT / 2) << 23));
  const Floats second = (Floats)(rest + ((127 + SCALE_EXPONENT - SCALE_EXPONENT / 2) << 23));
  return (Floats)deinterleave(row_scales, 2, odd) * first * second;
}
#else
INLINE Floats load_scales(const Weights* w, int64_t n, const uint8_t* tile, int group, int column, int odd) {
  return widen(*(const Words*)(tile + CODE_BYTES + (group * TILE_N + column) * 2) >> odd * 16, w->scale_type);
}
#endif

INLINE void load_group(const Weights* w, int64_t n, int64_t k, int index, int column, Group* restrict group) {
  const uint8_t* tile = tile_at(w, n, k);
  const Halves* zeros = (const Halves*)(tile + CODE_BYTES + (w->tile_groups * 2 + index) * TILE_N + column);
  UNROLL for (int v = 0; v < VECTORS; v++) {
    group->scales[v] = load_scales(w, n, tile, index, column + v / 2 * 2 * LANES, v % 2) * VALUE_UNIT;
    if (ZERO_POINTS) group->zeros[v] = __builtin_convertvector(zeros[v / 2], Words) >> v % 2 * 8 & 0xff;
  }
}

// What the codes at bit `shift` of each word stand for.
INLINE Floats values_at(Words words, int shift, Words zeros) {
#if BF16_DOT
  // Two bf16 in each lane: the code 16 bits up is that of the next K. An index has 5 bits.
  typedef float Values VECTOR(128);
  typedef uint32_t Bits VECTOR(128);
  typedef uint16_t Table VECTOR(64);
#if ZERO_POINTS
  const Values values = {0,   1,   2,   3,   4,   5,   6,   7,  8,  9,  10, 11, 12, 13, 14, 15,
                         -16, -15, -14, -13, -12, -11, -10, -9, -8, -7, -6, -5, -4, -3, -2, -1};
  const Table indices = (Table)(words >> shift & 0x000f000f) - (Table)(zeros | zeros << 16);
#else
  const Values values = {CODE_VALUES, CODE_VALUES};
  const Table indices = (Table)(words >> shift);
#endif
  return (Floats)_mm512_permutexvar_epi16((__m512i)indices,
                                          (__m512i) __builtin_convertvector((Bits)values >> 16, Table));
#elif defined(__AVX512BW__) && BITS == 4
  // An index has 4 bits.
  const Floats values = {CODE_VALUES};
  Floats found = _mm512_permutexvar_ps((__m512i)(words >> shift), values);
  if (ZERO_POINTS) found -= _mm512_permutexvar_ps((__m512i)zeros, values);
  return found;
#elif defined(ZERO_CODE)
  if (!ZERO_POINTS) zeros = (Words){0} + ZERO_CODE;
  return __builtin_convertvector((Ints)((words >> shift & ((1 << BITS) - 1)) - zeros), Floats);
#else
  static const int8_t VALUES[] = {CODE_VALUES, CODE_VALUES};
  const Words bytes = (Words)look_up(*(const Bytes*)VALUES, (Bytes)(words >> shift % 8 & 0x0f0f0f0f));
  return __builtin_convertvector((Ints)(bytes << (24 - shift / 8 * 8)) >> 24, Floats);
#endif
}

// Vector `v` of the unscaled weights at one of a quad's values of K. Both must be constants.
INLINE Floats decode(const Quad quad, const Group* group, int k, int v) {
  const int place = k / 2 * FAR_K_STRIDE + k % 2 * NEXT_K_STRIDE + v % 2 * NEXT_N_STRIDE;
  return values_at(quad[v / 2][place / WORD_CODES], place % WORD_CODES * BITS, group->zeros[v]);
}
