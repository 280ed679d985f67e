// Sorts the slots by expert. A slot is one of a token's top-k picks, and its row is its place among the sorted.
//
// Block e numbers the slots of expert e, starting from the count of all lower experts', so no block waits for another.
// One more block takes the slots of no expert. The order is stable: the GEMMs' order of sums may depend on the row.
#include "ptx.cuh"

constexpr int WARPS = THREADS / 32;

template <int BYTES>
DEVICE i64 integer_at(const void* values, i64 index) {
  return BYTES == 8 ? __ldg((const i64*)values + index) : __ldg((const int*)values + index);
}

struct Arguments {
  const void *ids, *slot_weights;
  const void* expert_map;  // from an id to its expert here, unless MAP_BYTES is 0
  int *counts, *tokens, *slots;
  float* weights;
  int slot_count, experts, map_size;

  DEVICE int expert_of(int slot) const {
    u64 id = integer_at<ID_BYTES>(ids, slot);  // A negative one is too large.
    if (MAP_BYTES) id = id < (u64)map_size ? integer_at<MAP_BYTES>(expert_map, id) : experts;
    return min(id, (u64)experts);
  }
  DEVICE float weight_of(int slot) const {
    return WEIGHT_BYTES == 4 ? __ldg((const float*)slot_weights + slot) : widen(__ldg((const u16*)slot_weights + slot));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) gemmtune_route(const __grid_constant__ Arguments args) {
  extern __shared__ char memory[];
  const int expert = blockIdx.x, warp = warp_id(), lane = lane_id();
  const int share = (args.slot_count + THREADS - 1) / THREADS * 32;  // Each warp has a stretch of the slots.
  const int first = warp * share, last = min(first + share, args.slot_count);

  u32 lower = 0, own = 0;
#pragma unroll 4
  for (int slot = first + lane; slot < last; slot += 32) {
    const int found = args.expert_of(slot);
    lower += found < expert, own += found == expert;
  }
  const auto totals = [&](int of) { return shared_address(memory) + of * 8; };
  lower = __reduce_add_sync(ALL_LANES, lower), own = __reduce_add_sync(ALL_LANES, own);
  if (lane == 0) store_shared(totals(warp), lower), store_shared(totals(warp) + 4, own);
  __syncthreads();

  const u32 its_lower = lane < WARPS ? load_shared_u32(totals(lane)) : 0;
  const u32 its_own = lane < WARPS ? load_shared_u32(totals(lane) + 4) : 0;
  const int count = __reduce_add_sync(ALL_LANES, its_own);
  int row = __reduce_add_sync(ALL_LANES, its_lower + (lane < warp ? its_own : 0));
  if (threadIdx.x == 0 && expert < args.experts) args.counts[expert] = count;
  if (own == 0) return;

#pragma unroll 4
  for (int base = first; base < last; base += 32) {
    const int slot = min(base + lane, last - 1);
    const bool is_own = args.expert_of(slot) == expert && base + lane < last;
    const float weight = args.weight_of(slot);
    const u32 owners = __ballot_sync(ALL_LANES, is_own);
    if (is_own) {
      const int place = row + __popc(owners & ((1u << lane) - 1));
      args.tokens[place] = slot / TOP_K;
      args.slots[place] = slot;
      args.weights[place] = expert < args.experts ? weight : 0;  // Padding may hold NaN.
    }
    row += __popc(owners);
  }
}
