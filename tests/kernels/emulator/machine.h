// What the stand-in headers ask of the emulated GPU. machine.cpp implements it.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct Index {
  u32 x, y;
};
extern Index threadIdx, blockIdx, gridDim;

namespace machine {

// Returns null, or the first fault.
const char* run(void (*kernel)(const void*), const void* argument, Index grid, int threads, int shared, int cluster);
void require(bool holds, const char* fault);
int rank();
int cluster();

char* shared(u32 address, u32 bytes, int rank = -1);  // checks bounds and alignment
void meet(int id, int count, bool waits);
void cluster_arrive();
void cluster_wait();

// Every lane of the warp offers up to 16 bytes, and gets all 32 offers.
using Offer = u32[4];
const Offer* exchange(const void* own, int bytes);

// Asynchronous work happens as late as it may, so that a missing wait shows.
void copy_later(u32 target, const void* source, int bytes);
void multiply_later(float* d, int tokens, const Offer* a, u32 address, bool bf16);
void multiply_e4m3_later(float* d, int tokens, const Offer* a, u32 address, bool adds);
void commit();
void complete(int pending);

void barrier_init(u32 address, int arrivals);
void barrier_count(u32 address, int arrivals, int bytes, int rank = -1);
void barrier_wait(u32 address, u32 parity);

float widen(u16 half, bool bf16);
u16 narrow(double value, bool bf16);
float widen_e4m3(u32 byte);
u32 narrow_e4m3(float value);
// Element (row, k) of an MMA's first operand, from the lanes' registers.
inline float fragment(const Offer* a, int row, int k, bool bf16) {
  return widen(a[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2] >> k % 2 * 16, bf16);
}
inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace machine
