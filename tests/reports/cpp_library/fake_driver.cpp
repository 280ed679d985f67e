// Stands in for libcuda, and records launches. A context or a stream is its device's number plus one.
// Device 0 is an H100, device 1 an A100, and device 2 a part of an H100 that holds clusters of two.
#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

struct Launch {
  int64_t x, y, cluster, threads, shared_bytes, device;
  const void* cubin;
  unsigned char argument[256];
};

thread_local std::vector<intptr_t> contexts;
thread_local Launch last;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::atomic<int> loads;

intptr_t current() { return contexts.empty() ? 0 : contexts.back(); }

template <typename T, typename Value>
CUresult give(T* target, Value value) {
  *target = (T)value;
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

// The library under test is linked with --wrap=dlopen, so that nothing else in the process meets this driver.
void* __wrap_dlopen(const char*, int flags) {
  Dl_info self;
  dladdr((void*)&current, &self);
  return dlopen(self.dli_fname, flags);
}
const Launch* last_launch() { return &last; }
int load_count() { return loads; }
int context_depth() { return contexts.size(); }

CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current()); }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, current() - 1); }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back((intptr_t)context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return contexts.pop_back(), CUDA_SUCCESS; }
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return stream || current() ? give(context, stream ? (intptr_t)stream : current()) : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return give(value, which != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 0 : device == 1 ? 8 : 9);
}
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "the fake driver refuses"); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}
CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? (loads++, give(library, code)) : CUDA_ERROR_NOT_PERMITTED;
}
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char*) { return give(kernel, library); }
CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) { return give(function, kernel); }
CUresult cuKernelSetAttribute(CUfunction_attribute, int, CUkernel, CUdevice) { return CUDA_SUCCESS; }
CUresult cuOccupancyMaxPotentialClusterSize(int* size, CUfunction, const CUlaunchConfig*) {
  return give(size, current() == 3 ? 2 : 8);
}
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* stride, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  *map = {{(cuuint64_t)address, box[1], *stride, sizes[0] * 2, sizes[1]}};
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  const int cluster = config->numAttrs ? config->attrs->value.clusterDim.x : 1;
  last = {config->gridDimX,       config->gridDimY, cluster,  config->blockDimX,
          config->sharedMemBytes, current() - 1,    function, {}};
  std::memcpy(last.argument, *arguments, sizeof last.argument);
  return CUDA_SUCCESS;
}

// What the example calls besides.
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return give(context, intptr_t(device + 1)); }
CUresult cuCtxSetCurrent(CUcontext context) { return cuCtxPushCurrent(context); }
CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream* stream, unsigned) { return give(stream, current()); }
CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { return give(address, std::calloc(bytes, 1)); }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return std::memcpy((void*)to, from, bytes), CUDA_SUCCESS;
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return std::memcpy(to, (void*)from, bytes), CUDA_SUCCESS;
}
CUresult cuMemsetD16(CUdeviceptr, unsigned short, size_t) { return CUDA_SUCCESS; }
CUresult cuStreamBeginCapture(CUstream, CUstreamCaptureMode) { return CUDA_SUCCESS; }
CUresult cuStreamEndCapture(CUstream, CUgraph*) { return CUDA_SUCCESS; }
CUresult cuGraphInstantiate(CUgraphExec*, CUgraph, unsigned long long) { return CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec, CUstream) { return CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec) { return CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph) { return CUDA_SUCCESS; }
}
