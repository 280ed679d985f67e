// Vectors of 32-bit lanes, in the compiler's vector extensions, and the little that differs between instruction sets.
#pragma once
#include <stdint.h>

// The sums of TOKENS tokens by VECTORS vectors of columns stay in registers, with room to decode beside them.
#if defined(__AVX512BW__)
#include <immintrin.h>
enum { LANES = 16, TOKENS = 4 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, TOKENS = 3 };
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, TOKENS = 4 };
#else
enum { LANES = 4, TOKENS = 2 };
#endif
enum { VECTORS = 4, VECTOR_BYTES = LANES * 4, CACHE_LINE = 64 };

#define VECTOR(bytes) __attribute__((vector_size(bytes), aligned(1), may_alias))
typedef float Floats VECTOR(VECTOR_BYTES);
typedef int32_t Ints VECTOR(VECTOR_BYTES);
typedef uint32_t Words VECTOR(VECTOR_BYTES);
typedef uint8_t Bytes VECTOR(VECTOR_BYTES);
typedef uint16_t Halves VECTOR(LANES * 2);  // one for each lane

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Words lane_numbers(void) {
  static const uint32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return *(const Words*)NUMBERS;
}

INLINE Words where(Ints condition, Words a, Words b) { return (a & (Words)condition) | (b & ~(Words)condition); }

// Spelled out, since a compiler that fused only some loops would make a row's bits depend on its batch.
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX512BW__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// Picks lanes from a, followed by b.
INLINE Words shuffle(Words a, Words b, Words lanes) {
#ifdef __clang__
  Words picked;
  UNROLL for (int i = 0; i < LANES; i++) picked[i] = (lanes[i] < LANES ? a : b)[lanes[i] % LANES];
  return picked;
#else
  return __builtin_shuffle(a, b, lanes);
#endif
}

// Word `index` of each of LANES records. Their size is a constant power of two.
INLINE Words deinterleave(const Words* records, int size, int index) {
  Words rows[size];
  UNROLL for (int i = 0; i < size; i++) rows[i] = records[i];
  UNROLL for (int level = 0; level < __builtin_ctz(size); level++) {
    UNROLL for (int i = 0; i < size >> (level + 1); i++) {
      rows[i] = shuffle(rows[2 * i], rows[2 * i + 1], lane_numbers() * 2 + (index >> level & 1));
    }
  }
  return rows[0];
}

// First within blocks of 4 by 4, and then the blocks. Each of these shuffles is one instruction, with no index vector.
INLINE void transpose(Words rows[LANES]) {
  const Words lanes = lane_numbers(), zip = (lanes & ~3) + lanes % 4 / 2 + lanes % 2 * LANES;
  const Words even_blocks = lanes + (lanes & ~3);
  UNROLL for (int level = 0; level < __builtin_ctz(LANES); level++) {
    Words from[LANES];
    UNROLL for (int i = 0; i < LANES; i++) from[i] = rows[i];
    UNROLL for (int i = 0; i < LANES; i++) {
      const int block = i / 4, row = i % 4;
      if (level < 2) {
        rows[i] = shuffle(from[block * 4 + row / 2], from[block * 4 + row / 2 + 2], zip + row % 2 * 2);
      } else {
        const int first = block * 8 % LANES + row;
        rows[i] = shuffle(from[first], from[first + 4], even_blocks + block * 8 / LANES * 4);
      }
    }
  }
}

// Each byte indexes a table of 16, which fills the vector by repeating. AVX-512 looks up whole lanes instead.
INLINE Bytes look_up(Bytes table, Bytes indices) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(__aarch64__)
  return (Bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  for (int i = 0; i < VECTOR_BYTES; i++) indices[i] = table[indices[i]];
  return indices;
#endif
}
