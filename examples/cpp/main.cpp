// Packs one layer's weights, and multiplies by them at each M: directly, and then from a CUDA graph.
//
//   example FOLDER N K M...
//
// The folder holds `codes` [N, K] as bytes, and `scales` [N, K / 128] and `x` [the largest M, K] in fp16.
// For each M it prints the config and a checksum of each result.
#include <cuda.h>
#include <gemmtune.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

namespace {

[[noreturn]] void fail(const std::string& message) {
  std::fprintf(stderr, "%s\n", message.c_str());
  std::exit(1);
}

void check(gemmtune::Status status) {
  if (!status.ok()) fail(status.message);
}

void check(CUresult result) {
  if (result != CUDA_SUCCESS) fail("the CUDA driver reports error " + std::to_string(result));
}

std::vector<uint8_t> read(const std::string& path, size_t bytes) {
  std::vector<uint8_t> content(bytes);
  if (!std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(content.data()), bytes)) {
    fail(path + " must hold " + std::to_string(bytes) + " bytes");
  }
  return content;
}

void* allocate(size_t bytes) {
  CUdeviceptr address = 0;
  if (bytes) check(cuMemAlloc(&address, bytes));
  return reinterpret_cast<void*>(address);
}

void* upload(const std::vector<uint8_t>& content) {
  void* copy = allocate(content.size());
  check(cuMemcpyHtoD(reinterpret_cast<CUdeviceptr>(copy), content.data(), content.size()));
  return copy;
}

// Then clears them, so that the next result stands on its own.
unsigned long long checksum(void* values, size_t count, uint16_t* host) {
  check(cuCtxSynchronize());
  check(cuMemcpyDtoH(host, reinterpret_cast<CUdeviceptr>(values), count * 2));
  check(cuMemsetD16(reinterpret_cast<CUdeviceptr>(values), 0, count));
  unsigned long long sum = 0;
  for (size_t i = 0; i < count; i++) sum += host[i] * (i + 1);
  return sum;
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 5) fail("usage: example FOLDER N K M...");
  const std::string folder = arguments[1];
  const int64_t n = std::atoll(arguments[2]), k = std::atoll(arguments[3]);
  std::vector<int64_t> ms(count - 4);
  std::transform(arguments + 4, arguments + count, ms.begin(), [](const char* text) { return std::atoll(text); });
  const int64_t max_m = *std::max_element(ms.begin(), ms.end());

  const gemmtune::Format format = {"int4", "fp16", 128, false};
  size_t packed_bytes, workspace_bytes;
  check(gemmtune::packed_bytes(format, n, k, &packed_bytes));
  check(gemmtune::workspace_bytes(format, max_m, n, k, &workspace_bytes));
  const auto codes = read(folder + "/codes", n * k), scales = read(folder + "/scales", n * (k / 128) * 2);
  std::vector<uint8_t> packed(packed_bytes);
  check(gemmtune::pack(format, codes.data(), scales.data(), nullptr, n, k, packed.data(), packed.size()));

  CUcontext context;
  CUstream stream;
  check(cuInit(0));
  check(cuDevicePrimaryCtxRetain(&context, 0));
  check(cuCtxSetCurrent(context));
  check(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
  const gemmtune::Weights w = {upload(packed), format};
  const gemmtune::Workspace workspace = {allocate(workspace_bytes), workspace_bytes};
  void *x = upload(read(folder + "/x", max_m * k * 2)), *out = allocate(max_m * n * 2);
  std::vector<uint16_t> host(max_m * n);

  for (const int64_t m : ms) {
    CUgraph graph;
    CUgraphExec replay;
    check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    check(gemmtune::int4_gemm(x, w, nullptr, out, m, n, k, workspace, stream));
    check(cuStreamEndCapture(stream, &graph));
    check(cuGraphInstantiate(&replay, graph, 0));

    check(gemmtune::int4_gemm(x, w, nullptr, out, m, n, k, workspace, stream));
    const auto direct = checksum(out, m * n, host.data());
    check(cuGraphLaunch(replay, stream));
    const auto replayed = checksum(out, m * n, host.data());

    gemmtune::Config config;
    check(gemmtune::find_config(format, m, n, k, &config));
    std::printf("%lld %s %d %llu %llu\n", static_cast<long long>(m), config.instance, config.kbatch, direct, replayed);
    check(cuGraphExecDestroy(replay));
    check(cuGraphDestroy(graph));
  }
}
