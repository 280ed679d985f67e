#include "driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <mutex>

// cuda.h makes some names macros for their current versions, so a name is expanded before it is quoted.
#define QUOTED(name) #name
#define FUNCTION(name) decltype(&::name) name = find<decltype(&::name)>(QUOTED(name))
#define CHECK(call) \
  if (const CUresult result = driver().call) return failure(result)

namespace gemmtune::detail {
namespace {

struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  bool is_whole = library;

  template <typename Function>
  Function find(const char* name) {
    void* address = library ? dlsym(library, name) : nullptr;
    is_whole &= address != nullptr;
    return reinterpret_cast<Function>(address);
  }

  FUNCTION(cuCtxGetCurrent);
  FUNCTION(cuCtxGetDevice);
  FUNCTION(cuCtxPopCurrent);
  FUNCTION(cuCtxPushCurrent);
  FUNCTION(cuDeviceGetAttribute);
  FUNCTION(cuGetErrorString);
  FUNCTION(cuKernelGetFunction);
  FUNCTION(cuKernelSetAttribute);
  FUNCTION(cuLaunchKernelEx);
  FUNCTION(cuLibraryGetKernel);
  FUNCTION(cuLibraryLoadData);
  FUNCTION(cuOccupancyMaxPotentialClusterSize);
  FUNCTION(cuStreamGetCtx);
  FUNCTION(cuTensorMapEncodeTiled);
  FUNCTION(cuThreadExchangeStreamCaptureMode);
};

const Driver& driver() {
  static const Driver opened;
  return opened;
}

gemmtune_status failure(CUresult result) {
  if (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_INVALID_CONTEXT) {
    return {GEMMTUNE_DRIVER_ERROR, "no CUDA context is current; pass a stream, or call cudaSetDevice in this thread"};
  }
  const char* message = nullptr;
  driver().cuGetErrorString(result, &message);
  return {GEMMTUNE_DRIVER_ERROR, message ? message : "the CUDA driver reports an unknown error"};
}

CUlaunchConfig launch_config(const Kernel& kernel, const Grid& grid) {
  CUlaunchConfig config{};
  config.gridDimX = grid.x, config.gridDimY = grid.y, config.gridDimZ = 1;
  config.blockDimX = kernel.threads, config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = kernel.shared_bytes;
  return config;
}

// In swizzled boxes of 128 bytes by `box_rows`.
gemmtune_status encode_tensor_map(Argument& argument) {
  const auto [matrix, offset, box_rows] = argument.tensor_map;
  const cuuint64_t sizes[] = {cuuint64_t(matrix->line_bytes / 2), cuuint64_t(matrix->lines)}, stride = matrix->stride;
  const cuuint32_t box[] = {64, cuuint32_t(box_rows)}, steps[] = {1, 1};
  CHECK(cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap*>(argument.bytes + offset), CU_TENSOR_MAP_DATA_TYPE_UINT16,
                               2, const_cast<void*>(matrix->values), sizes, &stride, box, steps,
                               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return OK;
}

}  // namespace

gemmtune_status Context::enter() {
  if (!driver().is_whole) return {GEMMTUNE_DRIVER_ERROR, "libcuda.so.1 is missing, or older than CUDA 12"};
  CUcontext wanted, current;
  CHECK(cuStreamGetCtx(stream, &wanted));
  CHECK(cuCtxGetCurrent(&current));
  if (wanted != current) {
    CHECK(cuCtxPushCurrent(wanted));
    was_pushed = true;
  }
  CHECK(cuCtxGetDevice(&device));
  if (device >= MAX_DEVICES) return {GEMMTUNE_WRONG_DEVICE, "only the first 64 devices can be used"};
  return OK;
}

Context::~Context() {
  CUcontext popped;
  if (was_pushed) driver().cuCtxPopCurrent(&popped);
}

gemmtune_status Context::load(Kernel& kernel) const {
  if (max_cluster(kernel)) return OK;
  static std::mutex loading;
  const std::lock_guard lock(loading);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;  // Loading would otherwise end a capture.
  CHECK(cuThreadExchangeStreamCaptureMode(&mode));
  const gemmtune_status loaded = max_cluster(kernel) ? OK : load_now(kernel);
  driver().cuThreadExchangeStreamCaptureMode(&mode);
  return loaded;
}

// A CUlibrary belongs to no context, so it outlives a reset of the device. It stays, as captured graphs point into it.
gemmtune_status Context::load_now(Kernel& kernel) const {
  int major, minor, cluster = 1;
  CHECK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  CHECK(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
  if (major * 10 + minor != capability) return WRONG_DEVICE;

  auto handle = static_cast<CUkernel>(kernel.handle.load());
  if (!handle) {
    CUlibrary library;
    CHECK(cuLibraryLoadData(&library, kernel.cubin, nullptr, nullptr, 0, nullptr, nullptr, 0));
    CHECK(cuLibraryGetKernel(&handle, library, kernel.entry));
    kernel.handle = handle;
  }
  CUfunction function;
  CHECK(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes, handle, device));
  CHECK(cuKernelGetFunction(&function, handle));
  if (major >= 9) {
    const CUlaunchConfig config = launch_config(kernel, {1, 1, 1, 0});
    CHECK(cuOccupancyMaxPotentialClusterSize(&cluster, function, &config));
  }
  kernel.max_cluster[device] = max(cluster, 1);
  return OK;
}

gemmtune_status Context::launch(const Kernel& kernel, const Grid& grid, Argument& argument) const {
  if (argument.tensor_map.matrix) {
    if (const gemmtune_status encoded = encode_tensor_map(argument); encoded.code) return encoded;
  }
  CUlaunchAttribute cluster{};
  cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  cluster.value.clusterDim = {unsigned(grid.cluster), 1, 1};
  CUlaunchConfig config = launch_config(kernel, grid);
  config.hStream = stream, config.attrs = &cluster, config.numAttrs = grid.cluster > 1;
  void* arguments[] = {argument.bytes};
  CHECK(cuLaunchKernelEx(&config, static_cast<CUfunction>(kernel.handle.load()), arguments, nullptr));
  return OK;
}

}  // namespace gemmtune::detail
