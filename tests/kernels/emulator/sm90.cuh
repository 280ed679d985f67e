// Stands in for the problem's header of this name.
#pragma once
#include "ptx.cuh"

struct alignas(64) TensorMap {
  i64 box_rows, address, stride, row_bytes, rows, unused[11];
};

inline bool elect_one() { return lane_id() == 0; }
template <int ID, int COUNT>
void threads_arrive() {
  machine::meet(ID, COUNT, false);
}
template <int ID, int COUNT>
void threads_sync() {
  machine::meet(ID, COUNT, true);
}

struct Barrier {
  u32 address;

  void init(u32 arrivals) const { machine::barrier_init(address, arrivals); }
  void arrive() const { machine::barrier_count(address, 1, 0); }
  void arrive_expecting(u32 bytes) const { machine::barrier_count(address, 1, bytes); }
  void arrive_when_copied() const { machine::commit(), machine::complete(0), arrive(); }
  void wait(u32 parity) const { machine::barrier_wait(address, parity); }
  void receive(int bytes, int rank = -1) const { machine::barrier_count(address, 0, -bytes, rank); }
};
inline void publish_barriers() {}

inline void prefetch(const TensorMap& map) { machine::require(map.rows > 0, "a tensor map is empty"); }
inline void copy_bulk(u32 target, const void* source, u32 bytes, Barrier done, u64) {
  machine::require(((u64)source | bytes) % 16 == 0, "a bulk copy is misaligned");
  __builtin_memcpy(machine::shared(target, bytes), source, bytes);
  done.receive(bytes);
}
inline void prefetch_bulk(const void* source, u32 bytes, u64) {
  machine::require(((u64)source | bytes) % 16 == 0 && (int)bytes > 0, "a prefetch is misaligned or empty");
}
inline void copy_box(u32 target, const TensorMap& map, int column, int row, Barrier done) {
  machine::require(target % 1024 == 0 && (map.address | map.stride) % 16 == 0, "a box is misaligned");
  for (int i = 0; i < map.box_rows * 64; i++) {
    const i64 line = row + i / 64, offset = (column + i % 64) * 2;
    const bool inside = line < map.rows && offset < map.row_bytes;
    *(u16*)machine::shared(machine::swizzled(target + i * 2), 2) =
        inside ? *(u16*)(map.address + line * map.stride + offset) : 0;
  }
  done.receive(map.box_rows * 128);
}

inline int cluster_index() { return machine::cluster(); }
inline int cluster_rank() { return machine::rank(); }
inline void cluster_arrive() { machine::cluster_arrive(); }
inline void cluster_wait() { machine::cluster_wait(); }
inline void send(int rank, u32 address, float4 v, Barrier done) {
  *(float4*)machine::shared(address, 16, rank) = v;
  done.receive(16, rank);
}

template <int COUNT>
void shrink_registers() {}
template <int COUNT>
void grow_registers() {}
template <typename T>
void pin(T&) {}

inline u64 swizzled_operand(u32 address) { return address / 16; }
inline void fence_async_proxy() {}
inline void wgmma_fence() {}
inline void wgmma_commit() { machine::commit(); }
template <int PENDING>
void wgmma_wait() {
  machine::complete(PENDING), __syncwarp();
}
inline void wgmma(float (&d)[BLOCK_M / 2], const u32 (&a)[4], u64 b) {
  machine::multiply_later(d, BLOCK_M, machine::exchange(a, 16), b * 16, BF16);
}
inline void wgmma_e4m3(float (&d)[BLOCK_M / 2], const u32 (&a)[4], u64 b, bool adds) {
  machine::multiply_e4m3_later(d, BLOCK_M, machine::exchange(a, 16), b * 16, adds);
}
