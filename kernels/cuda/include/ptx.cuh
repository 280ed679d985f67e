// Instructions of sm_80 and later, each behind a name. No CUDA header is included, which keeps NVRTC quick.
#pragma once
#include "instance.cuh"  // generated: the constants of the instance being compiled

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xffffffff;

DEVICE int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the value is the same in every lane.
DEVICE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE u32 load_shared_u16(u32 address) {
  u32 v;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(address));
  return v;
}
DEVICE u32 load_shared_u32(u32 address) {
  u32 v;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(v) : "r"(address));
  return v;
}
DEVICE void load_shared_words(u32 address, u32* v) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "r"(address));
}
DEVICE float4 load_shared_float4(u32 address) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
  return v;
}
DEVICE void store_shared(u32 address, u32 v) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(v) : "memory");
}
DEVICE void store_shared(u32 address, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

// Around a plain store the compiler may branch, which keeps the work before it from overlapping with the next's.
DEVICE void store_shared_if(bool wanted, u32 address, float4 v) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v4.f32 [%1], {%2, %3, %4, %5};}"
               :
               : "r"((u32)wanted), "r"(address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}
DEVICE void store_if(bool wanted, u16* to, u16 v) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2;}" ::"r"((u32)wanted), "l"(to), "h"(v));
}
DEVICE void store_if(bool wanted, u32* to, u32 v) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2;}" ::"r"((u32)wanted), "l"(to), "r"(v));
}

// (bits & mask) | fill in one instruction.
DEVICE u32 mask_and_fill(u32 bits, u32 mask, u32 fill) {
  u32 v;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(v) : "r"(bits), "r"(mask), "r"(fill));
  return v;
}
// (bits & mask) ^ flip, likewise.
DEVICE u32 mask_and_flip(u32 bits, u32 mask, u32 flip) {
  u32 v;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(v) : "r"(bits), "r"(mask), "r"(flip));
  return v;
}
// The bits of `set` where the mask has ones, and those of `clear` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 set, u32 clear) {
  u32 v;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(v) : "r"(set), "r"(mask), "r"(clear));
  return v;
}
// __byte_perm for selectors that are known to be under 8, which saves masking them.
DEVICE u32 select_bytes(u32 low, u32 high, u32 selectors) {
  u32 v;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(v) : "r"(low), "r"(high), "r"(selectors));
  return v;
}
// |a - b| in each byte.
DEVICE u32 byte_distances(u32 a, u32 b) {
  u32 v;
  asm("vabsdiff4.u32.u32.u32 %0, %1, %2, %3;" : "=r"(v) : "r"(a), "r"(b), "r"(0));
  return v;
}
DEVICE u32 rotate_left(u32 bits, int by) { return by ? __funnelshift_l(bits, bits, by) : bits; }
// Within one unit in the last place, for normal values whose reciprocals are normal.
DEVICE float reciprocal(float x) {
  float v;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(v) : "f"(x));
  return v;
}

// A pair is two 16-bit floats of the activations' type in one register, the first in the low half.
#if BF16
#define PTX_HALF "bf16"
constexpr int MANTISSA_BITS = 7, EXPONENT_BIAS = 127;
#else
#define PTX_HALF "f16"
constexpr int MANTISSA_BITS = 10, EXPONENT_BIAS = 15;
#endif
constexpr u32 powers_of_two(int first, int second) {
  return (first + EXPONENT_BIAS) + (second + EXPONENT_BIAS << 16) << MANTISSA_BITS;
}
constexpr u32 PAIR_ONE = powers_of_two(0, 0);
constexpr u32 PAIR_SIGNS = 0x80008000;  // also the pair (-0, -0)

DEVICE u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 v;
  asm("fma.rn." PTX_HALF "x2 %0, %1, %2, %3;" : "=r"(v) : "r"(a), "r"(b), "r"(c));
  return v;
}
// Both go through fma, the only bf16 arithmetic that sm_80 has.
DEVICE u32 pair_add(u32 a, u32 b) { return pair_fma(a, PAIR_ONE, b); }
DEVICE u32 pair_multiply(u32 a, u32 b) { return pair_fma(a, b, PAIR_SIGNS); }
DEVICE u32 pair_max(u32 a, u32 b) {
  u32 v;
  asm("max." PTX_HALF "x2 %0, %1, %2;" : "=r"(v) : "r"(a), "r"(b));
  return v;
}
DEVICE u32 pair_abs(u32 a) {
  u32 v;
  asm("abs." PTX_HALF "x2 %0, %1;" : "=r"(v) : "r"(a));
  return v;
}
// All ones in each half where a < b. Only for fp16.
DEVICE u32 pair_less(u32 a, u32 b) {
  u32 v;
  asm("set.lt.u32.f16x2 %0, %1, %2;" : "=r"(v) : "r"(a), "r"(b));
  return v;
}
// Written so, the choice of half costs the arithmetic that takes it no instruction.
DEVICE u32 repeat_half(u32 pair, int half) {
  u16 halves[2];
  u32 twice;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(twice) : "h"(halves[half]));
  return twice;
}
DEVICE u32 round_to_pair(float first, float second) {
  u32 v;
  asm("cvt.rn." PTX_HALF "x2.f32 %0, %1, %2;" : "=r"(v) : "f"(second), "f"(first));
  return v;
}
// To nearest, and at most 448. The first is the low byte.
DEVICE u32 round_to_e4m3_pair(float first, float second) {
  u16 v;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(v) : "f"(second), "f"(first));
  return v;
}
DEVICE float widen(u16 half) {
  if (BF16) return __uint_as_float((u32)half << 16);
  float v;
  asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(half));
  return v;
}

DEVICE void fence_sequential() { asm volatile("fence.sc.gpu;" ::: "memory"); }
DEVICE u64 load_acquire(const u64* pointer) {
  u64 v;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(v) : "l"(pointer) : "memory");
  return v;
}
DEVICE void store_release(u64* pointer, u64 v) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(pointer), "l"(v) : "memory");
}
DEVICE void store_relaxed(u64* pointer, u64 v) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(pointer), "l"(v) : "memory");
}

// Weights that one block alone reads should not push the activations and the code out of L2.
DEVICE u64 cache_policy(bool read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}
