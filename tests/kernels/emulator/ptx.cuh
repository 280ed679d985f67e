// Stands in for the problem's header of this name, and for CUDA's built-in names.
#pragma once
#include "instance.cuh"
#include "machine.h"

#define DEVICE inline
#define UNROLL
#define __global__
#define __shared__
#define __grid_constant__
#define __align__(bytes)
#define __launch_bounds__(...)

template <typename T>
struct alignas(16) Four {
  T x, y, z, w;
};
using float4 = Four<float>;
using int4 = Four<int>;

template <typename T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}
template <typename T>
T __ldg(const T* from) {
  return *from;
}
template <typename T>
T __ldcg(const T* from) {
  return *from;
}
template <typename T>
void __stcg(T* to, T v) {
  *to = v;
}

constexpr u32 ALL_LANES = 0xffffffff, PAIR_SIGNS = 0x80008000;

inline int lane_id() { return threadIdx.x % 32; }
inline int warp_id() { return threadIdx.x / 32; }
inline void __syncthreads() { machine::meet(0, THREADS, true); }
inline void __syncwarp() { machine::exchange(&threadIdx, 4); }
inline u32 __shfl_up_sync(u32, u32 v, int by) {
  return machine::exchange(&v, 4)[lane_id() - (lane_id() < by ? 0 : by)][0];
}
inline bool __all_sync(u32, u32 v) {
  const machine::Offer* all = machine::exchange(&v, 4);
  for (int lane = 0; lane < 32; lane++) v &= all[lane][0];
  return v;
}
template <typename T>
T __shfl_sync(u32, T v, int lane) {
  return *(const T*)machine::exchange(&v, 4)[lane];
}
template <typename T>
T __shfl_xor_sync(u32 lanes, T v, int flip) {
  return __shfl_sync(lanes, v, lane_id() ^ flip);
}
inline u32 __reduce_add_sync(u32, u32 v) {
  const machine::Offer* all = machine::exchange(&v, 4);
  u32 sum = 0;
  for (int lane = 0; lane < 32; lane++) sum += all[lane][0];
  return sum;
}
inline u32 __ballot_sync(u32 mask, bool v) { return __reduce_add_sync(mask, (u32)v << lane_id()); }
inline int __popc(u32 v) { return __builtin_popcount(v); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __expf(float v) { return __builtin_expf(v); }
inline u32 __reduce_max_sync(u32, u32 v) {
  const machine::Offer* all = machine::exchange(&v, 4);
  for (int lane = 0; lane < 32; lane++) v = max(v, all[lane][0]);
  return v;
}
inline u32 __byte_perm(u32 low, u32 high, u32 which) {
  u32 v = 0;
  for (int i = 0; i < 4; i++) v |= (((u64)high << 32 | low) >> (which >> i * 4 & 7) * 8 & 0xff) << i * 8;
  return v;
}

inline u32 shared_address(const void*) { return 0; }
inline u32 load_shared_u16(u32 address) { return *(u16*)machine::shared(address, 2); }
inline u32 load_shared_u32(u32 address) { return *(u32*)machine::shared(address, 4); }
inline void load_shared_words(u32 address, u32* v) { __builtin_memcpy(v, machine::shared(address, 16), 16); }
inline float4 load_shared_float4(u32 address) { return *(float4*)machine::shared(address, 16); }
inline void store_shared(u32 address, u32 v) { *(u32*)machine::shared(address, 4) = v; }
inline void store_shared(u32 address, float4 v) { *(float4*)machine::shared(address, 16) = v; }
inline void store_shared_if(bool wanted, u32 address, float4 v) {
  if (wanted) store_shared(address, v);
}

template <typename T>
void store_if(bool wanted, T* to, T v) {
  if (wanted) *to = v;
}

inline u32 mask_and_fill(u32 bits, u32 mask, u32 fill) { return (bits & mask) | fill; }
inline u32 mask_and_flip(u32 bits, u32 mask, u32 flip) { return (bits & mask) ^ flip; }
inline u32 select_bits(u32 mask, u32 set, u32 clear) { return (set & mask) | (clear & ~mask); }
inline u32 rotate_left(u32 bits, int by) { return ((u64)bits << 32 | bits) << by >> 32; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float __uint_as_float(u32 bits) { return *(float*)&bits; }
inline u32 __float_as_uint(float v) { return *(u32*)&v; }
inline u32 select_bytes(u32 low, u32 high, u32 selectors) {
  machine::require((selectors & 0x8888) == 0, "a selector asks for a byte's sign");
  return __byte_perm(low, high, selectors);
}
inline u32 byte_distances(u32 a, u32 b) {
  u32 v = 0;
  for (int shift = 0; shift < 32; shift += 8)
    v |= __builtin_abs((int)(a >> shift & 0xff) - (int)(b >> shift & 0xff)) << shift;
  return v;
}
inline u32 round_to_e4m3_pair(float first, float second) {
  return machine::narrow_e4m3(first) | machine::narrow_e4m3(second) << 8;
}
inline float reciprocal(float x) { return 1 / x; }

inline float widen(u16 half) { return machine::widen(half, BF16); }
inline u32 round_to_pair(double first, double second) {
  return machine::narrow(first, BF16) | machine::narrow(second, BF16) << 16;
}
inline u32 pair_fma(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) { return (double)widen(a >> shift) * widen(b >> shift) + widen(c >> shift); };
  return round_to_pair(half(0), half(16));
}
inline u32 pair_add(u32 a, u32 b) { return pair_fma(a, round_to_pair(1, 1), b); }
inline u32 pair_multiply(u32 a, u32 b) { return pair_fma(a, b, PAIR_SIGNS); }
inline u32 pair_max(u32 a, u32 b) {
  return round_to_pair(max(widen(a), widen(b)), max(widen(a >> 16), widen(b >> 16)));
}
inline u32 pair_abs(u32 a) { return a & ~PAIR_SIGNS; }
inline u32 pair_less(u32 a, u32 b) {
  return (widen(a) < widen(b)) * 0xffffu | (widen(a >> 16) < widen(b >> 16)) * 0xffff0000;
}
inline u32 repeat_half(u32 pair, int half) { return (u16)(pair >> half * 16) * 0x10001u; }
inline u32 powers_of_two(int first, int second) { return round_to_pair(__builtin_exp2(first), __builtin_exp2(second)); }

inline void fence_sequential() {}
inline u64 load_acquire(const u64* from) { return *from; }
inline void store_release(u64* to, u64 v) { *to = v; }
inline void store_relaxed(u64* to, u64 v) { *to = v; }
inline u64 cache_policy(bool) { return 0; }
