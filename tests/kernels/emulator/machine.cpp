// Runs a kernel's threads as fibers, one cluster at a time, the clusters in a shuffled order.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace machine {
namespace {

struct Meeting {
  int arrived = 0, generation = 0;
};
struct Warp {
  Meeting meeting;
  Offer offers[2][32];
};
struct Barrier {
  int arrivals, pending, bytes;
  u32 phase;
};
struct Block {
  Index index;
  std::vector<char> memory;
  std::vector<Warp> warps;
  Meeting meetings[16];
  std::map<u32, Barrier> barriers;
};
struct Thread {
  jmp_buf context;
  bool started = false, done = false;
  std::deque<std::vector<std::function<void()>>> groups{1};
};

constexpr size_t STACK_BYTES = 96 << 10;
std::vector<Block> blocks;
Thread* self;
jmp_buf scheduler;
std::function<void()> body;
const char* first_fault;
int own_rank, own_cluster, still_to_meet;
bool progressed;

void yield() {
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
}
template <typename Condition>
void wait_until(Condition holds) {
  while (!holds()) yield();
  progressed = true;
}
void arrive(Meeting& meeting, int count, bool waits) {
  const int generation = meeting.generation;
  progressed = true;
  if (++meeting.arrived == count) meeting = {0, generation + 1};
  if (waits) wait_until([&] { return meeting.generation != generation; });
}
void start() {
  body();
  self->done = progressed = true;
  still_to_meet--;
  yield();
}
void resume(Thread& thread, char* stack) {
  self = &thread;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.context, 1);
  thread.started = true;
  static ucontext_t fresh;
  if (!fresh.uc_stack.ss_size) getcontext(&fresh);
  fresh.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&fresh, start, 0);
  setcontext(&fresh);
}
Barrier& barrier(u32 address, int rank) {
  auto& barriers = blocks[rank < 0 ? own_rank : rank].barriers;
  require(barriers.count(address), "an mbarrier is used before it is initialised");
  return barriers[address];
}

}  // namespace

const char* run(void (*kernel)(const void*), const void* argument, Index grid, int threads, int shared, int cluster) {
  const std::unique_ptr<char[]> stacks(new char[STACK_BYTES * threads * cluster]);
  std::vector<u32> order(grid.x * grid.y / cluster);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::minstd_rand(order.size()));
  body = [=] { kernel(argument); };
  gridDim = grid, first_fault = nullptr;
  for (const u32 number : order) {
    blocks.clear();
    for (u32 block = number * cluster; block < (number + 1) * cluster; block++)  // Shared memory starts as NaN.
      blocks.push_back(
          {{block % grid.x, block / grid.x}, std::vector<char>(shared, -1), std::vector<Warp>(threads / 32)});
    own_cluster = blocks[0].index.x / cluster, still_to_meet = threads * cluster;
    std::vector<Thread> all(threads * cluster);
    while (std::any_of(all.begin(), all.end(), [](const Thread& each) { return !each.done; })) {
      progressed = false;
      for (u32 i = 0; i < all.size() && !first_fault; i++) {
        own_rank = i / threads, threadIdx = {i % threads, 0}, blockIdx = blocks[own_rank].index;
        if (!all[i].done) resume(all[i], &stacks[i * STACK_BYTES]);
      }
      if (first_fault || !progressed) return first_fault ? first_fault : "deadlock";
    }
  }
  return nullptr;
}

void require(bool holds, const char* fault) {
  if (!holds) first_fault = fault, yield();
}
int rank() { return own_rank; }
int cluster() { return own_cluster; }

char* shared(u32 address, u32 bytes, int rank) {
  auto& memory = blocks[rank < 0 ? own_rank : rank].memory;
  require((u64)address + bytes <= memory.size(), "an access lies outside shared memory");
  require(address % std::min(bytes, 16u) == 0, "an access to shared memory is misaligned");
  return &memory[address];
}
void meet(int id, int count, bool waits) { arrive(blocks[own_rank].meetings[id], count, waits); }
void cluster_arrive() { still_to_meet--, progressed = true; }
void cluster_wait() {
  wait_until([] { return still_to_meet <= 0; });
}

const Offer* exchange(const void* own, int bytes) {
  Warp& warp = blocks[own_rank].warps[threadIdx.x / 32];
  Offer* offers = warp.offers[warp.meeting.generation % 2];
  std::memcpy(offers[threadIdx.x % 32], own, bytes);
  arrive(warp.meeting, 32, true);
  return offers;
}

void copy_later(u32 target, const void* source, int bytes) {
  require((u64)source % 16 == 0, "cp.async reads a misaligned address");
  char* to = shared(target, 16);
  std::memset(to, -1, 16);  // From now on the old content may be gone.
  self->groups.back().push_back([=] { std::memcpy(std::memset(to, 0, 16), source, bytes); });
}
void multiply_later(float* d, int tokens, const Offer* a, u32 address, bool bf16) {
  const int lane = threadIdx.x % 32;
  float rows[2][16];
  for (int i = 0; i < 32; i++) rows[i / 16][i % 16] = fragment(a, lane / 4 + i / 16 * 8, i % 16, bf16);
  self->groups.back().push_back([=] {
    for (int i = 0; i < tokens / 2; i++) {
      const int token = i / 4 * 8 + lane % 4 * 2 + i % 2;
      for (int k = 0; k < 16; k += 8) {
        const u16* b = (const u16*)shared(swizzled(address + token * 128 + k * 2), 16);
        for (int j = 0; j < 8; j++) d[i] += rows[i / 2 % 2][k + j] * widen(b[j], bf16);
      }
    }
  });
}
// Like the tensor cores, it cuts each term to 13 bits below the leading bit of the largest.
void multiply_e4m3_later(float* d, int tokens, const Offer* a, u32 address, bool adds) {
  const int lane = threadIdx.x % 32;
  float rows[2][32];
  for (int i = 0; i < 64; i++)
    rows[i / 32][i % 32] = widen_e4m3(a[lane / 4 * 4 + i % 16 / 4][i / 32 + i % 32 / 16 * 2] >> i % 4 * 8);
  self->groups.back().push_back([=] {
    for (int i = 0; i < tokens / 2; i++) {
      const int token = i / 4 * 8 + lane % 4 * 2 + i % 2;
      float terms[33] = {adds ? d[i] : 0}, largest = 0;
      for (int k = 0; k < 32; k += 16) {
        const char* b = shared(swizzled(address + token * 128 + k), 16);
        for (int j = 0; j < 16; j++) terms[1 + k + j] = rows[i / 2 % 2][k + j] * widen_e4m3(b[j]);
      }
      for (const float term : terms) largest = std::max(largest, std::fabs(term));
      const float unit = largest ? std::scalbn(1.f, std::ilogb(largest) - 13) : 1;
      d[i] = 0;
      for (const float term : terms) d[i] += std::trunc(term / unit) * unit;
    }
  });
}
void commit() { self->groups.emplace_back(); }
void complete(int pending) {
  for (auto& groups = self->groups; (int)groups.size() > pending + 1; groups.pop_front())
    for (const auto& work : groups.front()) work();
}

void barrier_init(u32 address, int arrivals) {
  shared(address, 8);
  blocks[own_rank].barriers[address] = {arrivals, arrivals, 0, 0};
}
void barrier_count(u32 address, int arrivals, int bytes, int rank) {
  Barrier& b = barrier(address, rank);
  b.pending -= arrivals, b.bytes += bytes, progressed = true;
  require(b.pending >= 0, "an mbarrier gets too many arrivals");
  if (b.pending == 0 && b.bytes == 0) b.pending = b.arrivals, b.phase ^= 1;
}
void barrier_wait(u32 address, u32 parity) {
  const Barrier& b = barrier(address, -1);
  wait_until([&] { return b.phase != parity; });
}

float widen(u16 half, bool bf16) {
  u32 bits = bf16 ? half << 16 : (half & 0x8000) << 16 | (half & 0x7fff) << 13;
  if (!bf16 && (half & 0x7c00) == 0x7c00) bits |= 0x7f800000;
  float value;
  std::memcpy(&value, &bits, 4);
  return bf16 ? value : value * 0x1p112f;
}
u16 narrow(double value, bool bf16) {
  const int mantissa = bf16 ? 7 : 10, bias = bf16 ? 127 : 15, infinity = (2 * bias + 1) << mantissa;
  if (!std::isfinite(value)) return std::isnan(value) ? 0x7fff : std::signbit(value) << 15 | infinity;
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  const int steps = std::nearbyint(std::scalbn(std::fabs(value), mantissa - exponent));
  return std::signbit(value) << 15 | std::min(infinity, ((exponent + bias - 1) << mantissa) + steps);
}
float widen_e4m3(u32 byte) {
  return (byte & 0x7f) == 0x7f ? NAN : widen((byte & 0x80) << 8 | (byte & 0x7f) << 7, false) * 256;
}
u32 narrow_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  const float size = std::min(std::fabs(value), 448.f);
  const int exponent = std::max(std::ilogb(size), -6);
  return std::signbit(value) << 7 | ((exponent + 6) << 3) + (int)std::nearbyint(std::scalbn(size, 3 - exponent));
}

}  // namespace machine
