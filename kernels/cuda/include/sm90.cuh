// mbarriers, TMA, clusters and wgmma.
#pragma once
#include "ptx.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int ID, int COUNT>
DEVICE void threads_arrive() {
  asm volatile("bar.arrive %0, %1;" ::"n"(ID), "n"(COUNT) : "memory");
}
template <int ID, int COUNT>
DEVICE void threads_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(ID), "n"(COUNT) : "memory");
}

struct Barrier {
  u32 address;

  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Arrives, as one of the barrier's count, once this thread's cp.asyncs so far have landed.
  DEVICE void arrive_when_copied() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  DEVICE void wait(u32 parity) const {
    asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
                 :
                 : "r"(address), "r"(parity)
                 : "memory");
  }
};
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEVICE void copy_bulk(u32 target, const void* source, u32 bytes, Barrier done, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;"
      :
      : "r"(target), "l"(source), "r"(bytes), "r"(done.address), "l"(policy)
      : "memory");
}
DEVICE void prefetch_bulk(const void* source, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source), "r"(bytes), "l"(policy));
}
// Whatever lies outside the tensor arrives as zeros.
DEVICE void copy_box(u32 target, const TensorMap& map, int column, int row, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];"
      :
      : "r"(target), "l"(&map), "r"(column), "r"(row), "r"(done.address)
      : "memory");
}

DEVICE int cluster_index() {
  int v;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(v));
  return v;
}
DEVICE int cluster_rank() {
  int v;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(v));
  return v;
}
// A barrier of all the cluster's threads that have not exited. Relaxed, since a release would flush the SM's writes.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
DEVICE u32 address_in_block(u32 address, int rank) {
  u32 v;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(v) : "r"(address), "r"(rank));
  return v;
}
// Writes to the shared memory of block `rank`, and counts the bytes on that block's `done`.
DEVICE void send(int rank, u32 address, float4 v, Barrier done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(address_in_block(address, rank)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w),
                 "r"(address_in_block(done.address, rank))
               : "memory");
}

template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Keeps the compiler from moving a register's reads and writes across a wgmma fence or wait.
DEVICE void pin(u32& v) { asm volatile("" : "+r"(v)::"memory"); }
DEVICE void pin(float& v) { asm volatile("" : "+f"(v)::"memory"); }
template <typename T, int COUNT>
DEVICE void pin(T (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) pin(values[i]);
}

// Describes rows of 128 bytes under the 128-byte swizzle, as TMA writes them. Add bytes / 16 to move it.
DEVICE u64 swizzled_operand(u32 address) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = (1024ull / 16) << 32, ADDRESS_BITS = 0x3ffff;
  return SWIZZLE_128 | EIGHT_ROWS_APART | (address & ADDRESS_BITS) / 16;
}
// wgmma reads shared memory through the async proxy. Unlike TMA, cp.async writes it through the generic one.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// d[64 x BLOCK_M] += a[64 x 16] * b[16 x BLOCK_M]. The operand lists, whose length varies, come from instance.cuh.
DEVICE void wgmma(float (&d)[BLOCK_M / 2], const u32 (&a)[4], u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned." WGMMA_SHAPE "k16.f32." PTX_HALF "." PTX_HALF " " WGMMA_OPERANDS
               ", 1, 1, 1, 0;"
               : WGMMA_OUTPUTS(d)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
// The same for a[64 x 32] and b[32 x BLOCK_M] in E4M3. Unless it `adds`, it sets d.
DEVICE void wgmma_e4m3(float (&d)[BLOCK_M / 2], const u32 (&a)[4], u64 b, bool adds) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, " WGMMA_ADDS ", 0; wgmma.mma_async.sync.aligned." WGMMA_SHAPE
               "k32.f32.e4m3.e4m3 " WGMMA_OPERANDS ", p, 1, 1;}"
               : WGMMA_OUTPUTS(d)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)adds));
}
