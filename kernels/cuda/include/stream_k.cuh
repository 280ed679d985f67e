// A persistent grid that shares out its last, partial wave. scheduler.py chooses the numbers.
//
// Whole waves of tiles are dealt round-robin. Each remaining tile has an owner, which computes its first
// `owner_steps` steps of K. The other blocks are helpers, and divide the tails of those tiles evenly:
//
//            k ->                        Owners walk K side by side, so L2 serves their activations together.
//   tile 0   | owner 0      | 3 3 3 3 |  Helpers get a little less, so an owner normally finds their sums waiting.
//   tile 1   | owner 1      | 3 3 4 4 |
//   tile 2   | owner 2      | 4 4 4 4 |
#pragma once
#include "accumulator.cuh"
#include "work_tile.cuh"

struct StreamKScheduler {
  int m_blocks, n_blocks, steps;
  int whole_tiles, split_tiles, owner_steps;
  int helper_steps;  // each helper's share of the tails, laid end to end

  DEVICE int tail_steps() const { return steps - owner_steps; }
  DEVICE int first_helper(int split_tile) const { return split_tile * tail_steps() / helper_steps; }
  DEVICE int last_helper(int split_tile) const { return ((split_tile + 1) * tail_steps() - 1) / helper_steps; }

  // Calls `visit` on each work tile of this block. There is one call site, so that the main loop is compiled once.
  template <typename Visit>
  DEVICE void for_each(Visit visit) const {
    const int block = blockIdx.x, helper = block - split_tiles;
    int tile = block, cursor = helper * helper_steps;
    bool owns = helper < 0;
    const int end = owns ? cursor : min(cursor + helper_steps, split_tiles * tail_steps());
    while (tile < whole_tiles || owns || cursor < end) {
      WorkTile s = {0, 0, 0, steps, -1};
      if (tile >= whole_tiles && owns) {
        s.split_tile = block, s.last = owner_steps, owns = false;
      } else if (tile >= whole_tiles) {
        s.split_tile = cursor / tail_steps();
        s.first = owner_steps + cursor % tail_steps();
        s.last = min(steps, s.first + end - cursor);
        cursor += s.last - s.first;
      }
      place(s, s.split_tile < 0 ? tile : whole_tiles + s.split_tile);
      tile += gridDim.x;
      visit(s);
    }
  }

 private:
  // Tiles are numbered down bands of about 1024 tokens, so that a wave's operands stay in L2. Several
  // problems share no weights, and their idle blocks should come last.
  DEVICE void place(WorkTile& s, int tile) const {
    constexpr int BAND = SEVERAL_PROBLEMS ? 1 : 1024 / BLOCK_M;
    const int band = tile / (BAND * n_blocks), within = tile % (BAND * n_blocks);
    const int height = min(BAND, m_blocks - band * BAND);
    s.token = (band * BAND + within % height) * BLOCK_M;
    s.column = within / height * BLOCK_N;
  }
};

// Sums the parts of split tiles, warp by warp, in global scratch memory.
//
// A warp posts its sums and raises a flag; whichever warp then sees every flag adds the parts in the order of
// K. So nobody waits for a block that may not be running, and equal calls give equal bits. Two warps may both
// finish a tile, which is harmless. The scratch needs no clearing: a raised flag is a 64-bit pattern that no
// arithmetic produces, and the finisher lowers it.
class PartialSums {
  static constexpr int WARPS = BLOCK_N / 16 / N_FRAGMENTS;
  static constexpr u64 RAISED = 0x7fd3fff57fe9ffb7;  // NaNs with odd payloads, in every float type
  struct Slot {
    Fragment fragments[N_FRAGMENTS][M_FRAGMENTS][32];
    u64 flag, padding[15];
  };

  Slot *owner, *helpers, *own;
  int helper_count;

 public:
  DEVICE PartialSums(void* scratch, const StreamKScheduler& scheduler, int split_tile, int warp) {
    // Tile and helper both only grow along the tails, so their sum numbers the helpers' work tiles.
    const auto slot = [&](int index) { return (Slot*)scratch + index * WARPS + warp; };
    const int first = scheduler.first_helper(split_tile);
    owner = slot(split_tile);
    helpers = slot(scheduler.split_tiles + split_tile + first);
    helper_count = scheduler.last_helper(split_tile) - first + 1;
    own = blockIdx.x == split_tile ? owner : slot(split_tile + blockIdx.x);
  }

  // Returns true if this warp is to store the tile, with the whole sum in `sums`.
  DEVICE bool complete(Accumulator& sums) const {
    const bool owner_is_last = own == owner && all_raised(helper_count);
    if (!owner_is_last) {
      post(sums);
      if (!all_raised(helper_count + 1)) return false;
      each_fragment([&](int s, int p) { sums.set(s, p, __ldcg(&owner->fragments[s][p][lane_id()])); });
    }
    for (const Slot* part = helpers; part < helpers + helper_count * WARPS; part += WARPS)
      each_fragment([&](int s, int p) { sums.set(s, p, sums.get(s, p) + __ldcg(&part->fragments[s][p][lane_id()])); });
    if (lane_id() <= helper_count) store_relaxed(lane_flag(), 0);
    return true;
  }

 private:
  template <typename Visit>
  static DEVICE void each_fragment(Visit visit) {
    UNROLL for (int s = 0; s < N_FRAGMENTS; s++) { UNROLL for (int p = 0; p < M_FRAGMENTS; p++) visit(s, p); }
  }

  // Lane i looks after helper i's flag, and the lane after those after the owner's.
  DEVICE u64* lane_flag() const { return &(lane_id() < helper_count ? helpers + lane_id() * WARPS : owner)->flag; }

  DEVICE bool all_raised(int flags) const {
    const bool raised = lane_id() >= flags || load_acquire(lane_flag()) == RAISED;
    __syncwarp();
    return __all_sync(ALL_LANES, raised);
  }

  DEVICE void post(const Accumulator& sums) const {
    each_fragment([&](int s, int p) { __stcg(&own->fragments[s][p][lane_id()], sums.get(s, p)); });
    __syncwarp();
    if (lane_id() == 0) {
      store_release(&own->flag, RAISED);
      fence_sequential();  // Of two warps that post at once, at least one sees the other's flag.
    }
    __syncwarp();
  }
};
