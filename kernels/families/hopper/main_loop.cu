// out[M, N] = x[M, K] * dequantise(w[N, K])^T on sm_90, for any operation with packed weights.
//
// The operands are swapped: weights are dequantised straight into wgmma's register operand, and tokens are its N,
// so a few tokens waste little. One producer thread fills the pipeline's stages by TMA. The consumers form K_SLICES
// slices that take turns at the stages; each warpgroup multiplies N_FRAGMENTS weight tiles by all BLOCK_M tokens.
// Where rows are gathered, the warps after the producer's copy the activations in its place.
//
// The operation names four types in components.cuh: Decoder, Mma, Epilogue and ProblemVisitor.
#include "cluster_sum.cuh"
#include "components.cuh"
#include "gains.cuh"
#include "row_scales.cuh"
#include "serial_k.cuh"
#include "stream_k.cuh"
#include "tile_pairs.cuh"

constexpr int TILE_N = Decoder::TILE_N, TILE_K = Decoder::TILE_K, TILE_BYTES = Decoder::TILE_BYTES;
constexpr int TILE_MMAS = TILE_K / Mma::K;
constexpr int N_TILES = BLOCK_N / TILE_N, K_TILES = BLOCK_K / TILE_K;  // in a stage
constexpr int SLICE_WARPS = N_TILES / N_FRAGMENTS * 4, CONSUMER_WARPS = K_SLICES * SLICE_WARPS;
constexpr int GATHER_THREADS = GATHERS ? THREADS - (CONSUMER_WARPS + 1) * 32 : 0;
constexpr int BATCH = Mma::BATCH;
// One TMA copy of activations brings 128 bytes of each token, as if they held 16-bit values.
constexpr int BOX_MMAS = 4, BOX_HALVES = 64, BOX_BYTES = BLOCK_M * 128, BOXES = K_TILES * TILE_MMAS / BOX_MMAS;
constexpr int X_STAGE_BYTES = BOXES * BOX_BYTES, W_STAGE_BYTES = N_TILES * K_TILES * TILE_BYTES;

#if GATHERS
using Activations = Mma::Gathered;
#else
using Activations = Mma::Activations;
#endif
using Weights = Decoder::Weights;
#if SERIAL
using Arguments = ProblemVisitor<Activations, Weights, Epilogue, SerialScheduler>;
#elif STREAM_K
using Arguments = ProblemVisitor<Activations, Weights, Epilogue, StreamKScheduler>;
#else
using Arguments = ProblemVisitor<Activations, Weights, Epilogue, ClusterScheduler>;
#endif

// A position in the pipeline. Shared memory holds every stage's activations, then every stage's weights,
// then the problem visitor's storage, and last the barriers.
struct Pipeline {
  u32 memory, barriers;
  int stage = 0;
  u32 parity = 0;

  DEVICE u32 activations() const { return memory + stage * X_STAGE_BYTES; }
  DEVICE u32 weights(int n_tile, int k_tile) const {
    return memory + STAGES * X_STAGE_BYTES + stage * W_STAGE_BYTES + (n_tile * K_TILES + k_tile) * TILE_BYTES;
  }
  DEVICE u32 storage() const { return barriers - VISITOR_BYTES; }
  DEVICE Barrier barrier(int index) const { return {barriers + index * 8}; }
  DEVICE Barrier filled() const { return barrier(stage); }
  DEVICE Barrier emptied() const { return barrier(STAGES + 1 + stage); }
  DEVICE Barrier sums_arrived() const { return barrier(STAGES); }
  DEVICE void advance(int stages) {
    stage += stages;
    if (stage >= STAGES) stage -= STAGES, parity ^= 1;
  }
};

// The producer takes half a microsecond to reach its first copy, so the first weights are asked for ahead of it.
// More would hold up the first stage, which wide tiles need sooner than the rest.
DEVICE void prefetch_weights(const Arguments& args, u32 storage) {
  constexpr int BYTES = BLOCK_M <= 48 ? 16 << 10 : 8 << 10, DEPTH = (BYTES - 1) / (N_TILES * TILE_BYTES) + 1;
  const u64 policy = cache_policy(args.reads_weights_once());
  args.for_each(storage, [&](const WorkTile& work, const Activations&, const Weights& w, const Epilogue&) {
    const int first = work.first * K_TILES, tiles = min(DEPTH, min(work.last * K_TILES, w.k_tiles) - first);
    UNROLL for (int n = 0; n < N_TILES; n++) {
      prefetch_bulk(w.tile(work.column / TILE_N + n, first), tiles * TILE_BYTES, policy);
    }
  });
}

DEVICE void produce(const Arguments& args, Pipeline pipeline) {
  const u64 policy = cache_policy(args.reads_weights_once());
  args.for_each(pipeline.storage(), [&](const WorkTile& work, const Activations& x, const Weights& w, const Epilogue&) {
#pragma unroll 1
    for (int step = work.first; step < work.last; step++, pipeline.advance(1)) {
      pipeline.emptied().wait(pipeline.parity ^ 1);
      pipeline.filled().arrive_expecting((GATHERS ? 0 : X_STAGE_BYTES) + W_STAGE_BYTES);
      UNROLL for (int n = 0; n < N_TILES; n++) {
        UNROLL for (int k = 0; k < K_TILES; k++) {
          const char* tile = w.tile(work.column / TILE_N + n, step * K_TILES + k);
          copy_bulk(pipeline.weights(n, k), tile, TILE_BYTES, pipeline.filled(), policy);
        }
      }
#if !GATHERS
      UNROLL for (int box = 0; box < BOXES; box++) {
        const int k = step * (BOXES * BOX_HALVES) + box * BOX_HALVES;
        copy_box(pipeline.activations() + box * BOX_BYTES, x, k, work.token, pipeline.filled());
      }
#endif
    }
  });
}

#if GATHERS
// Lays the rows out as TMA would, and never waits for them.
DEVICE void gather(const Arguments& args, Pipeline pipeline, u32 thread) {
  const auto place = [&](u32 line, int box, u32 chunk) {
    return pipeline.activations() + box * BOX_BYTES + line * 128 + (chunk ^ line % 8) * 16;
  };
  const auto fill = [&](const WorkTile& work, const Activations& x, const Weights&, const Epilogue& out) {
#pragma unroll 1
    for (int step = work.first; step < work.last; step++, pipeline.advance(1)) {
      pipeline.emptied().wait(pipeline.parity ^ 1);
      x.copy<BOXES, GATHER_THREADS>(work.token, out.m, step * BOXES * 128, thread, place);
      pipeline.filled().arrive_when_copied();
    }
  };
  args.for_each(pipeline.storage(), fill);
  commit_copies();
  wait_copies<0>();  // The arrivals must not outlive their thread.
}
#endif

// Multiplies this slice's stages of a work tile into `sums`. One batch of wgmmas runs while the next is dequantised.
DEVICE void multiply(Accumulator& sums, Pipeline& pipeline, const Activations& x, int token, int steps, int member) {
  u32 operands[2][N_FRAGMENTS][BATCH][4];
  Barrier previous = {0};
  Gains<Decoder> gains(sums);
  Mma chain(sums.values, x, token);
#pragma unroll 1
  for (int step = 0; step < steps; step += K_SLICES, pipeline.advance(K_SLICES)) {
    pipeline.filled().wait(pipeline.parity);
    if (GATHERS) fence_async_proxy();
    const u64 activations = swizzled_operand(pipeline.activations());
    UNROLL for (int k = 0; k < K_TILES; k++) {
      Decoder decoders[N_FRAGMENTS];
      UNROLL for (int s = 0; s < N_FRAGMENTS; s++) {
        const WeightShare share(member / 4 * N_FRAGMENTS + s, member % 4);
        decoders[s].load(pipeline.weights(share.n_tile, k), share.thread);
      }

      UNROLL for (int batch = 0; batch < TILE_MMAS / BATCH; batch++) {
        auto& a = operands[batch % 2];
        wgmma_wait<1>();  // The batch that last read `a` is done, and with it, at batch 1, the previous stage.
        if (k == 0 && batch == 1 && step > 0 && lane_id() == 0) previous.arrive();
        const auto decode = [&] {
          UNROLL for (int s = 0; s < N_FRAGMENTS; s++) {
            UNROLL for (int i = 0; i < BATCH; i++) gains.decode(decoders, s, batch * BATCH + i, a[s][i]);
          }
          pin(a);
        };
        decode();
        if (batch == 0 && !gains.suit(decoders)) {  // Checking first would leave the tensor cores idle.
          wgmma_wait<0>();
          pin(sums.values);
          gains.adjust(decoders, sums);
          pin(sums.values);
          decode();
        }
        chain.prepare(decoders, batch * BATCH);
        wgmma_fence();
        UNROLL for (int i = 0; i < BATCH; i++) {
          const int mma = k * TILE_MMAS + batch * BATCH + i;
          const u64 b = activations + (mma / BOX_MMAS * BOX_BYTES + mma % BOX_MMAS * 32) / 16;
          UNROLL for (int s = 0; s < N_FRAGMENTS; s++) chain.run(s, batch * BATCH + i, a[s][i], b);
        }
        wgmma_commit();
      }
    }
    previous = pipeline.emptied();
  }
  chain.finish(x, token);
  if (STREAM_K && lane_id() == 0) previous.arrive();
  gains.remove(sums);
}

DEVICE void consume(const Arguments& args, Pipeline pipeline, int warp) {
  const int slice = warp / SLICE_WARPS, member = warp % SLICE_WARPS;
  pipeline.advance(slice);
  const auto compute = [&](const WorkTile& work, const Activations& x, const Weights& w, const Epilogue& out) {
    const int column = work.column + member / 4 * N_FRAGMENTS * TILE_N + member % 4 * 16;
    const auto sum = [&](Accumulator& into, const WorkTile& part) {
      const RowScales row_scales(into, w, part, column);
      const int steps = part.last - part.first - slice;  // One of several problems may have none.
      if (!SEVERAL_PROBLEMS || SERIAL || steps > 0) multiply(into, pipeline, x, work.token, steps, member);
      row_scales.apply(into);
    };
    Accumulator sums;
    sums.start(out, work.token, column, work.first + slice == 0);
#if SERIAL
    args.scheduler.sum_parts(sums, work, sum);
    sums.store(out, work.token, column);
#elif STREAM_K
    sum(sums, work);
    if (work.split_tile < 0 || PartialSums(args.scratch, args.scheduler, work.split_tile, warp).complete(sums))
      sums.store(out, work.token, column);
#else
    sum(sums, work);
    ClusterSum(args.scheduler, warp, pipeline.memory).store(sums, out, work.token, column, pipeline.sums_arrived());
#endif
  };
  args.for_each(pipeline.storage(), compute);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm(const __grid_constant__ Arguments args) {
  constexpr int BARRIERS = 2 * STAGES + 1, READY_ID = 1, READY_THREADS = CONSUMER_WARPS * 32 + 32 + GATHER_THREADS;
  constexpr int SWIZZLE_ALIGNMENT = 1024;
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) char memory[];
  const Pipeline pipeline = {shared_address(memory), shared_address(memory) + SHARED_BYTES - BARRIERS * 8};
  if (!STREAM_K && !SEVERAL_PROBLEMS && threadIdx.x == 0) prefetch_weights(args, pipeline.storage());
  const int warp = warp_id();
  args.prepare(pipeline.storage());

  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (warp > CONSUMER_WARPS) {
#if GATHERS
      threads_sync<READY_ID, READY_THREADS>();
      gather(args, pipeline, threadIdx.x - (THREADS - GATHER_THREADS));
#endif
      return;
    }
    if (elect_one()) {
#if !GATHERS
      prefetch(args.first_activations());
#endif
      UNROLL for (int i = 0; i < BARRIERS; i++) {
        pipeline.barrier(i).init(i < STAGES ? 1 + GATHER_THREADS : i == STAGES ? CONSUMER_WARPS : SLICE_WARPS);
      }
      publish_barriers();
    }
    __syncwarp();
    threads_arrive<READY_ID, READY_THREADS>();  // The first copies need not wait for the consumers.
    if (elect_one()) produce(args, pipeline);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    threads_sync<READY_ID, READY_THREADS>();
    consume(args, pipeline, warp);
  }
}
