// out[M, N] = x[M, K] * dequantise(w[N, K])^T on sm_90, for any operation with packed weights.
//
// The operands are swapped: weights are dequantised straight into wgmma's register operand, and tokens are its N,
// so a few tokens waste little. One producer thread fills a ring of stages by TMA. The consumers form TEAMS teams
// that take turns at the stages; each warpgroup of a team multiplies STRIPS weight tiles by all BLOCK_M tokens.
#include "cluster_k.cuh"
#include "operation.cuh"
#include "stream_k.cuh"

constexpr int N_TILES = BLOCK_N / TILE_N, K_TILES = BLOCK_K / TILE_K;  // in a stage
constexpr int TEAM_WARPS = N_TILES / STRIPS * 4, CONSUMER_WARPS = TEAMS * TEAM_WARPS;
constexpr int BATCH = 2;                                    // wgmmas for each strip between two commits
constexpr int BOX_K = 64, BOX_BYTES = BLOCK_M * BOX_K * 2;  // one TMA copy of activations
constexpr int X_STAGE_BYTES = BLOCK_K / BOX_K * BOX_BYTES, W_STAGE_BYTES = N_TILES * K_TILES * TILE_BYTES;

#if STREAM_K
using Arguments = Products<TensorMap, StreamSchedule>;
#else
using Arguments = Products<TensorMap, ClusterSchedule>;
#endif

// A position in the ring. Shared memory holds every stage's activations, then every stage's weights,
// then the products' notes, and last the barriers.
struct Ring {
  u32 memory, barriers;
  int stage = 0;
  u32 parity = 0;

  DEVICE u32 activations() const { return memory + stage * X_STAGE_BYTES; }
  DEVICE u32 weights(int n_tile, int k_tile) const {
    return memory + STAGES * X_STAGE_BYTES + stage * W_STAGE_BYTES + (n_tile * K_TILES + k_tile) * TILE_BYTES;
  }
  DEVICE u32 notes() const { return barriers - NOTES_BYTES; }
  DEVICE Barrier barrier(int index) const { return {barriers + index * 8}; }
  DEVICE Barrier filled() const { return barrier(stage); }
  DEVICE Barrier emptied() const { return barrier(STAGES + 1 + stage); }
  DEVICE Barrier sums_arrived() const { return barrier(STAGES); }
  DEVICE void advance(int stages) {
    stage += stages;
    if (stage >= STAGES) stage -= STAGES, parity ^= 1;
  }
};

DEVICE void produce(const Arguments& args, Ring ring) {
  const u64 policy = cache_policy(args.reads_weights_once());
  args.for_each(ring.notes(), [&](const Segment& segment, const TensorMap& x, const Weights& w, const Output&) {
#pragma unroll 1
    for (int step = segment.first; step < segment.last; step++, ring.advance(1)) {
      ring.emptied().wait(ring.parity ^ 1);
      ring.filled().arrive_expecting(X_STAGE_BYTES + W_STAGE_BYTES);
      UNROLL for (int n = 0; n < N_TILES; n++) {
        UNROLL for (int k = 0; k < K_TILES; k++) {
          const char* tile = w.tile(segment.column / TILE_N + n, step * K_TILES + k);
          copy_bulk(ring.weights(n, k), tile, TILE_BYTES, ring.filled(), policy);
        }
      }
      UNROLL for (int box = 0; box < BLOCK_K / BOX_K; box++) {
        const int k = step * BLOCK_K + box * BOX_K;
        copy_box(ring.activations() + box * BOX_BYTES, x, k, segment.token, ring.filled());
      }
    }
  });
}

// Multiplies this team's stages of a segment into `sums`. One batch of wgmmas runs while the next is dequantised.
DEVICE void multiply(Accumulator& sums, Ring& ring, int steps, int member) {
  u32 operands[2][STRIPS][BATCH][4];
  Barrier previous = {0};
  pin(sums.strips);
#pragma unroll 1
  for (int step = 0; step < steps; step += TEAMS, ring.advance(TEAMS)) {
    ring.filled().wait(ring.parity);
    const u64 activations = swizzled_operand(ring.activations());
    UNROLL for (int k = 0; k < K_TILES; k++) {
      Strip strips[STRIPS];
      UNROLL for (int s = 0; s < STRIPS; s++) strips[s].load(ring.weights(member / 4 * STRIPS + s, k), member % 4);

      UNROLL for (int batch = 0; batch < TILE_MMAS / BATCH; batch++) {
        auto& a = operands[batch % 2];
        wgmma_wait<1>();  // The batch that last read `a` is done, and with it, at batch 1, the previous stage.
        if (k == 0 && batch == 1 && step > 0 && lane_id() == 0) previous.arrive();
        UNROLL for (int s = 0; s < STRIPS; s++) {
          UNROLL for (int i = 0; i < BATCH; i++) strips[s].operand(batch * BATCH + i, a[s][i]);
        }
        pin(a);
        wgmma_fence();
        UNROLL for (int i = 0; i < BATCH; i++) {
          const int depth = k * TILE_K + (batch * BATCH + i) * 16;
          const u64 b = activations + (depth / BOX_K * BOX_BYTES + depth % BOX_K * 2) / 16;
          UNROLL for (int s = 0; s < STRIPS; s++) wgmma(sums.strips[s], a[s][i], b);
        }
        wgmma_commit();
      }
    }
    previous = ring.emptied();
  }
  wgmma_wait<0>();
  pin(sums.strips);
  if (STREAM_K && (!SEVERAL_PRODUCTS || steps > 0) && lane_id() == 0) previous.arrive();
}

DEVICE void consume(const Arguments& args, Ring ring, int warp) {
  const int team = warp / TEAM_WARPS, member = warp % TEAM_WARPS;
  ring.advance(team);
  args.for_each(ring.notes(), [&](const Segment& segment, const TensorMap&, const Weights&, const Output& out) {
    const int column = segment.column + member / 4 * STRIPS * TILE_N + member % 4 * 16;
    Accumulator sums;
    sums.start(out, segment.token, column, segment.first + team == 0);
    multiply(sums, ring, segment.last - segment.first - team, member);
#if STREAM_K
    if (segment.split_tile >= 0 && !PartialSums(args.scratch, args.schedule, segment.split_tile, warp).complete(sums))
      return;
#else
    if (TEAMS > 1 || args.schedule.kbatch > 1)
      return ClusterSum::store(sums, args.schedule, out, segment.token, segment.column, warp, ring.memory,
                                      ring.sums_arrived());
#endif
    sums.store(out, segment.token, column);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm(const __grid_constant__ Arguments args) {
  constexpr int BARRIERS = 2 * STAGES + 1, READY_ID = 1, READY_THREADS = CONSUMER_WARPS * 32 + 32;
  constexpr int SWIZZLE_ALIGNMENT = 1024;
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) char memory[];
  const Ring ring = {shared_address(memory), shared_address(memory) + SHARED_BYTES - BARRIERS * 8};
  const int warp = warp_id();
  args.take_notes(ring.notes());

  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (warp > CONSUMER_WARPS) return;
    if (elect_one()) {
      prefetch(args.first_activations());
      UNROLL for (int i = 0; i < BARRIERS; i++) ring.barrier(i).init(i <= STAGES ? 1 : TEAM_WARPS);
      publish_barriers();
    }
    __syncwarp();
    threads_arrive<READY_ID, READY_THREADS>();  // The first copies need not wait for the consumers.
    if (elect_one()) produce(args, ring);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    threads_sync<READY_ID, READY_THREADS>();
    consume(args, ring, warp);
  }
}
