// The host's microseconds for each of `calls` launches, through the library or through the driver alone.
#include <cuda.h>
#include <gemmtune.h>

#include <chrono>

namespace {

// Negative if a launch fails.
template <typename Launch>
double time(int calls, Launch launch) {
  int failures = 0;
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; i++) failures += launch() != 0;
  const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
  return failures ? -1 : taken.count() / calls;
}

}  // namespace

extern "C" double time_library(int calls, void* x, gemmtune_weights w, void* out, int m, int n, int k,
                               gemmtune_workspace workspace, CUstream stream) {
  return time(calls, [&] { return gemmtune::int4_gemm(x, w, nullptr, out, m, n, k, workspace, stream).code; });
}

extern "C" double time_driver(int calls, decltype(&cuLaunchKernelEx) launch, const CUlaunchConfig* config,
                              CUfunction function, void* argument) {
  return time(calls, [&] { return launch(config, function, &argument, nullptr); });
}
