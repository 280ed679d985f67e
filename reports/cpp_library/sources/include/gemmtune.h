// Tuned GEMM kernels for quantised weights, from `gemmtune export --format cpp-lib`. The C interface comes first, and
// the C++ one wraps it. Every function is safe from many threads, and none throws or aborts.
#pragma once
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct CUstream_st* gemmtune_stream;  // a CUstream or a cudaStream_t

enum gemmtune_code {
  GEMMTUNE_OK,
  GEMMTUNE_INVALID_ARGUMENT,  // a null pointer, a size out of range, or a value that cannot be packed
  GEMMTUNE_MISALIGNED,
  GEMMTUNE_BUFFER_TOO_SMALL,
  GEMMTUNE_FORMAT_NOT_EXPORTED,
  GEMMTUNE_WRONG_DEVICE,
  GEMMTUNE_DRIVER_ERROR
};

typedef struct gemmtune_status {
  int code;             // a gemmtune_code
  const char* message;  // never null, and valid for good
} gemmtune_status;

typedef struct gemmtune_format {
  const char* weights;  // "int4", "int8", "mxfp4" or "nvfp4"
  const char* dtype;    // of the activations, bias and output: "fp16" or "bf16"
  int group_size;       // -1 for one scale a row; 32 for mxfp4 and 16 for nvfp4
  int zero_points;      // 0 or 1
} gemmtune_format;

typedef struct gemmtune_weights {
  const void* data;  // what a packer wrote, on the device and on 16 bytes
  gemmtune_format format;
} gemmtune_weights;

// Device memory on 16 bytes, which needs no clearing. Calls that may run at the same time need one each.
typedef struct gemmtune_workspace {
  void* data;
  size_t bytes;
} gemmtune_workspace;

typedef struct gemmtune_config {
  const char* instance;
  int kbatch;
  int is_tuned;  // 0 if the table has no such shape, and this is the fallback's choice
} gemmtune_config;

// These five need no GPU and no driver.
gemmtune_status gemmtune_packed_bytes(gemmtune_format format, int64_t n, int64_t k, size_t* bytes);

// Packs weights whose values are (code - zero) * scale, in host memory. `codes` is [n, k], a byte each. `scales` and
// `zeros` are [n, k / group size]. Without zero points `zeros` is null, and each is 8 for int4 and 128 for int8.
gemmtune_status gemmtune_pack(gemmtune_format format, const uint8_t* codes, const void* scales, const uint8_t* zeros,
                              int64_t n, int64_t k, void* packed, size_t packed_bytes);

// The same for a checkpoint's FP4 tensors. `codes` is [n, k / 2], with even k in the low nibbles. `scales` is
// [n, k / group size], in E8M0 for mxfp4 and E4M3 for nvfp4. Unless `tensor_scales` [n] is null, it multiplies nvfp4's
// rows.
gemmtune_status gemmtune_pack_fp4(gemmtune_format format, const uint8_t* codes, const uint8_t* scales,
                                  const float* tensor_scales, int64_t n, int64_t k, void* packed, size_t packed_bytes);

// Enough for every M up to `max_m`.
gemmtune_status gemmtune_workspace_bytes(gemmtune_format format, int64_t max_m, int64_t n, int64_t k, size_t* bytes);

gemmtune_status gemmtune_find_config(gemmtune_format format, int64_t m, int64_t n, int64_t k, gemmtune_config* config);

// Loads every kernel on the stream's device. Otherwise each is loaded by the first call that needs it.
gemmtune_status gemmtune_load(gemmtune_stream stream);

// Enqueues out = x @ w.T + bias, on the stream's device. It neither allocates nor synchronises, and may be captured.
// The rows of x [m, k] lie `x_stride` values apart, each on 16 bytes. `bias` [n] may be null. `out` is [m, n],
// contiguous, and on 4 bytes if n is even.
gemmtune_status gemmtune_gemm(const void* x, int64_t x_stride, gemmtune_weights w, const void* bias, void* out,
                              int64_t m, int64_t n, int64_t k, gemmtune_workspace workspace, gemmtune_stream stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}

#include <string_view>

namespace gemmtune {

using Config = gemmtune_config;
using Format = gemmtune_format;
using Stream = gemmtune_stream;
using Weights = gemmtune_weights;
using Workspace = gemmtune_workspace;

struct [[nodiscard]] Status : gemmtune_status {
  bool ok() const noexcept { return code == GEMMTUNE_OK; }
};

inline Status packed_bytes(const Format& format, int64_t n, int64_t k, size_t* bytes) noexcept {
  return {gemmtune_packed_bytes(format, n, k, bytes)};
}

inline Status pack(const Format& format, const uint8_t* codes, const void* scales, const uint8_t* zeros, int64_t n,
                   int64_t k, void* packed, size_t packed_bytes) noexcept {
  return {gemmtune_pack(format, codes, scales, zeros, n, k, packed, packed_bytes)};
}

inline Status pack_fp4(const Format& format, const uint8_t* codes, const uint8_t* scales, const float* tensor_scales,
                       int64_t n, int64_t k, void* packed, size_t packed_bytes) noexcept {
  return {gemmtune_pack_fp4(format, codes, scales, tensor_scales, n, k, packed, packed_bytes)};
}

inline Status workspace_bytes(const Format& format, int64_t max_m, int64_t n, int64_t k, size_t* bytes) noexcept {
  return {gemmtune_workspace_bytes(format, max_m, n, k, bytes)};
}

inline Status find_config(const Format& format, int64_t m, int64_t n, int64_t k, Config* config) noexcept {
  return {gemmtune_find_config(format, m, n, k, config)};
}

inline Status load(Stream stream = nullptr) noexcept { return {gemmtune_load(stream)}; }

inline Status gemm(const void* x, int64_t x_stride, const Weights& w, const void* bias, void* out, int64_t m, int64_t n,
                   int64_t k, Workspace workspace, Stream stream) noexcept {
  return {gemmtune_gemm(x, x_stride, w, bias, out, m, n, k, workspace, stream)};
}

// These take a contiguous x, and weights of their own format only.
inline Status int4_gemm(const void* x, const Weights& w, const void* bias, void* out, int64_t m, int64_t n, int64_t k,
                        Workspace workspace, Stream stream) noexcept {
  if (!w.format.weights || std::string_view(w.format.weights) != "int4") {
    return {{GEMMTUNE_INVALID_ARGUMENT, "int4_gemm takes int4 weights; gemm takes any"}};
  }
  return gemm(x, k, w, bias, out, m, n, k, workspace, stream);
}

inline Status int8_gemm(const void* x, const Weights& w, const void* bias, void* out, int64_t m, int64_t n, int64_t k,
                        Workspace workspace, Stream stream) noexcept {
  if (!w.format.weights || std::string_view(w.format.weights) != "int8") {
    return {{GEMMTUNE_INVALID_ARGUMENT, "int8_gemm takes int8 weights; gemm takes any"}};
  }
  return gemm(x, k, w, bias, out, m, n, k, workspace, stream);
}

}  // namespace gemmtune
#endif
