// Stands in for the problem's header of this name.
#pragma once
#include "ptx.cuh"

inline void copy_async_padded(u32 target, const void* source, int bytes) { machine::copy_later(target, source, bytes); }
inline void copy_async(u32 target, const void* source) { machine::copy_later(target, source, 16); }
inline void commit_copies() { machine::commit(); }
template <int PENDING>
void wait_copies() {
  machine::complete(PENDING);
}

inline void load_matrices(u32 address, u32 (&v)[4]) {
  const machine::Offer* rows = machine::exchange(machine::shared(address, 16), 16);
  for (int i = 0; i < 4; i++) v[i] = rows[i * 8 + lane_id() / 4][lane_id() % 4];
}
inline void load_transposed_matrices(u32 address, u32 (&v)[4]) {
  const machine::Offer* rows = machine::exchange(machine::shared(address, 16), 16);
  const auto value = [&](int row) -> u32 { return ((const u16*)rows[row])[lane_id() / 4]; };
  for (int i = 0; i < 4; i++) v[i] = value(i * 8 + lane_id() % 4 * 2) | value(i * 8 + lane_id() % 4 * 2 + 1) << 16;
}

// Lane 4g + t holds the same stretches of K of a's rows g and g + 8 as of b's column g.
template <typename Sum, typename Dot>
void mma(Sum* d, const u32* a, const u32* b, Dot dot) {
  machine::Offer as[4];
  __builtin_memcpy(as, machine::exchange(a, 16) + lane_id() / 4 * 4, sizeof as);
  const machine::Offer* bs = machine::exchange(b, 8);
  for (int i = 0; i < 4; i++) {
    const int column = lane_id() % 4 * 2 + i % 2;
    for (int t = 0; t < 8; t++) d[i] += dot(as[t % 4][i / 2 + t / 4 * 2], bs[column * 4 + t % 4][t / 4]);
  }
}
inline void mma_halves(float* d, const u32 (&a)[4], const u32* b) {
  mma(d, a, b, [](u32 x, u32 y) { return widen(x) * widen(y) + widen(x >> 16) * widen(y >> 16); });
}
inline void mma_bytes(int* d, const u32 (&a)[4], const u32 (&b)[2]) {
  mma(d, a, b, [](u32 x, u32 y) {
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(x >> shift) * (signed char)(y >> shift);
    return sum;
  });
}
