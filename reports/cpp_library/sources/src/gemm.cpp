#include "driver.h"

using namespace gemmtune::detail;

namespace {

constexpr Int VALUE_BYTES = 2, MAX_STRIDE = Int(1) << 38;  // A tensor map's stride has 40 bits.

Call call_of(const void* x, Int x_stride, const void* w, const void* bias, void* out, Int m, Int n, Int k,
             void* scratch) {
  const Matrix rows = {x, x_stride * VALUE_BYTES, k * VALUE_BYTES, m};
  return {rows, scratch, {w, ceil_div(n, TILE_N), ceil_div(k, TILE_K)}, {out, bias, m, n}, k};
}

uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

gemmtune_status check_operands(const Call& call) {
  const auto& [x, scratch, w, out, k] = call;
  if (!x.values || !w.values || !out.values) return {GEMMTUNE_INVALID_ARGUMENT, "x, the weights or out is null"};
  if ((address(x.values) | x.stride) % 16) {
    return {GEMMTUNE_MISALIGNED, "each row of x must start on 16 bytes; pad x_stride to a multiple of 8"};
  }
  if (address(w.values) % 16) return {GEMMTUNE_MISALIGNED, "the packed weights must start on 16 bytes"};
  if (address(scratch) % 16) return {GEMMTUNE_MISALIGNED, "the workspace must start on 16 bytes"};
  if (address(out.bias) % 2) return {GEMMTUNE_MISALIGNED, "bias must start on 2 bytes"};
  if (address(out.values) % (out.n % 2 ? 2 : 4)) {
    return {GEMMTUNE_MISALIGNED, "out must start on 4 bytes, or on 2 if n is odd"};
  }
  if (address(x.values) < address(out.values) + out.m * out.n * VALUE_BYTES &&
      address(out.values) < address(x.values) + uintptr_t(x.lines - 1) * x.stride + x.line_bytes) {
    return {GEMMTUNE_INVALID_ARGUMENT, "out must not overlap x"};
  }
  return OK;
}

}  // namespace

gemmtune_status gemmtune_gemm(const void* x, int64_t x_stride, gemmtune_weights w, const void* bias, void* out,
                              int64_t m, int64_t n, int64_t k, gemmtune_workspace workspace, gemmtune_stream stream) {
  const Entry entry = find_entry(w.format, m, n, k);
  if (entry.status.code || m == 0) return entry.status;
  if (x_stride < k || x_stride > MAX_STRIDE) return {GEMMTUNE_INVALID_ARGUMENT, "x_stride must be from k to 2^38"};
  const Call call = call_of(x, x_stride, w.data, bias, out, m, n, k, workspace.data);
  if (const gemmtune_status checked = check_operands(call); checked.code) return checked;

  const Row& row = entry.row(m);
  Argument argument;
  Grid grid = row.kernel->prepare(call, row.kbatch, argument);
  if (size_t(grid.scratch_bytes) > (workspace.data ? workspace.bytes : 0)) {
    return {GEMMTUNE_BUFFER_TOO_SMALL, "the workspace is too small; gemmtune_workspace_bytes gives its size"};
  }

  const Context context(stream);
  if (context.status.code) return context.status;
  if (const gemmtune_status loaded = context.load(*row.kernel); loaded.code) return loaded;
  if (const int limit = context.max_cluster(*row.kernel); limit < grid.cluster) {
    grid = row.kernel->prepare(call, limit, argument);  // KBatch is only an upper limit.
  }
  return context.launch(*row.kernel, grid, argument);
}

gemmtune_status gemmtune_workspace_bytes(gemmtune_format format, int64_t max_m, int64_t n, int64_t k, size_t* bytes) {
  const Entry entry = find_entry(format, max_m, n, k);
  if (entry.status.code) return entry.status;
  if (!bytes) return {GEMMTUNE_INVALID_ARGUMENT, "bytes is null"};
  Int most = 0, first = 1;
  for (const Row& row : entry.shape->rows) {
    // Only the last wave needs scratch, and that repeats within MAX_SLOTS blocks along M.
    const Int step = row.kernel->block_m, last = min(min(row.m_max, max_m), first + MAX_SLOTS * step);
    for (Int m = first; m <= last; m += step - (m - 1) % step) {
      Argument argument;
      const Call call = call_of(nullptr, k, nullptr, nullptr, nullptr, m, n, k, nullptr);
      most = max(most, row.kernel->prepare(call, row.kbatch, argument).scratch_bytes);
    }
    first = row.m_max + 1;
  }
  *bytes = most;
  return OK;
}

gemmtune_status gemmtune_load(gemmtune_stream stream) {
  const Context context(stream);
  if (context.status.code) return context.status;
  for (Kernel* kernel : kernels) {
    if (const gemmtune_status loaded = context.load(*kernel); loaded.code) return loaded;
  }
  return OK;
}
