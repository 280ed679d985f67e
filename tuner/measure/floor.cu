// The floor of any memory-bound kernel: read the bytes, and do nothing with them.
struct Arguments {
  const uint4* chunks;
  unsigned long long count;
  unsigned* sink;  // null, which the compiler cannot know
};

extern "C" __global__ void gemmtune_floor(const Arguments args) {
  unsigned seen = 0;
  const unsigned long long stride = gridDim.x * blockDim.x;
#pragma unroll 8
  for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < args.count; i += stride) {
    const uint4 chunk = __ldcs(args.chunks + i);
    seen ^= chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  if (seen == 1 && args.sink) *args.sink = seen;
}
