// Reads and writes the rows of torch's matrices as floats. Compilers differ on 16-bit types, so this works on the bits.
#pragma once
#include <string.h>

#include "vectors.h"

typedef enum { FP16, BF16, FP32 } Type;

typedef struct {
  uint8_t* data;
  int64_t row_stride, type;
} Matrix;

enum { FP32_INFINITY = 0x7f800000, FP16_INFINITY = 0x7c00, FP16_NAN = 0x7e00, BF16_NAN = 0x7fc0, HALF_SIGN = 0x8000 };
enum { FP16_SMALLEST_NORMAL = 0x0400, FP16_SHIFT = 13, FP16_REBIAS = (127 - 15) << 23 };

// Of the low half of each lane. It makes no subnormal float, which a thread may be set to flush to zero.
INLINE Floats widen(Words bits, Type type) {
  if (type == BF16) return (Floats)(bits << 16);
  const Ints size = (Ints)bits & (HALF_SIGN - 1);
  const Words normal = (Words)((size << FP16_SHIFT) + FP16_REBIAS) | ((Words)(size >= FP16_INFINITY) & FP32_INFINITY);
  const Words subnormal = (Words)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  return (Floats)(where(size < FP16_SMALLEST_NORMAL, subnormal, normal) | (bits & HALF_SIGN) << 16);
}

INLINE Words shift_to_nearest_even(Words bits, int shift) {
  return (bits + ((1 << (shift - 1)) - 1) + (bits >> shift & 1)) >> shift;
}

INLINE Words narrow(Floats values, Type type) {
  const Words bits = (Words)values, none = {0};
  if (type == BF16) return where(values == values, shift_to_nearest_even(bits, 16), none + BF16_NAN);
  const Floats size = (Floats)(bits & INT32_MAX);
  const Words normal = shift_to_nearest_even((Words)size - FP16_REBIAS, FP16_SHIFT);
  const Words subnormal = (Words)(size + 0.5f) & (HALF_SIGN - 1);  // The last place of 0.5 is the smallest fp16.
  const Words beyond = where(values == values, none + FP16_INFINITY, none + FP16_NAN);
  return where(size < 0x1p-14f, subnormal, where(size < 0x1p16f, normal, beyond)) | (bits >> 16 & HALF_SIGN);
}

// A vector of a row's elements, as they are stored. Only `count` of them exist, and the rest are zero.
INLINE Words load_bits(const Matrix* matrix, int64_t row, int64_t column, int64_t count) {
  const int size = matrix->type == FP32 ? 4 : 2;
  const uint8_t* from = matrix->data + (row * matrix->row_stride + column) * size;
  Words tail = {0};
  if (count <= 0) return tail;
  if (count < LANES) from = memcpy(&tail, from, count * size);
  return size == 4 ? *(const Words*)from : __builtin_convertvector(*(const Halves*)from, Words);
}

INLINE Floats load(const Matrix* matrix, int64_t row, int64_t column, int64_t count) {
  const Words bits = load_bits(matrix, row, column, count);
  return matrix->type == FP32 ? (Floats)bits : widen(bits, matrix->type);
}

INLINE void store(const Matrix* matrix, int64_t row, int64_t column, int64_t count, Floats values) {
  const int size = matrix->type == FP32 ? 4 : 2;
  uint8_t* to = matrix->data + (row * matrix->row_stride + column) * size;
  Floats tail;
  void* whole = count < LANES ? (void*)&tail : to;
  if (size == 4) {
    *(Floats*)whole = values;
  } else {
    *(Halves*)whole = __builtin_convertvector(narrow(values, matrix->type), Halves);
  }
  if (count < LANES) memcpy(to, &tail, count * size);
}
