#include <algorithm>

#include "tables.h"

using namespace gemmtune::detail;

namespace {

bool are_codes(const uint8_t* values, Int count, const Layout& layout) {
  uint8_t seen = 0;
  for (Int i = 0; i < count; i++) seen |= values[i];
  return seen >> layout.bits == 0;
}

bool give_finite_weights(const uint8_t* scales, Int count, const Layout& layout) {
  for (Int i = 0; i < count; i++) {
    uint32_t bits = 0;
    std::memcpy(&bits, scales + i * layout.scale_bytes, layout.scale_bytes);
    if ((bits & layout.scale_magnitude) > layout.max_scale) return false;
  }
  return true;
}

}  // namespace

gemmtune_status gemmtune::detail::check_buffers(const Layout& layout, const void* codes, const void* scales, Int n,
                                                Int k, const void* packed, size_t packed_bytes) {
  if (!codes || !scales || !packed) return {GEMMTUNE_INVALID_ARGUMENT, "codes, scales or packed is null"};
  if (packed_bytes < layout.bytes(n, k)) {
    return {GEMMTUNE_BUFFER_TOO_SMALL, "packed is too small; gemmtune_packed_bytes gives its size"};
  }
  return OK;
}

gemmtune_status gemmtune_packed_bytes(gemmtune_format format, int64_t n, int64_t k, size_t* bytes) {
  const Entry entry = find_entry(format, 0, n, k);
  if (entry.status.code) return entry.status;
  if (!bytes) return {GEMMTUNE_INVALID_ARGUMENT, "bytes is null"};
  *bytes = entry.variant->layout.bytes(n, k);
  return OK;
}

gemmtune_status gemmtune_pack(gemmtune_format format, const uint8_t* codes, const void* scales, const uint8_t* zeros,
                              int64_t n, int64_t k, void* packed, size_t packed_bytes) {
  const Entry entry = find_entry(format, 0, n, k);
  if (entry.status.code) return entry.status;
  const Layout& layout = entry.variant->layout;
  const bool per_channel = entry.variant->format.group_size == PER_CHANNEL;
  const Int groups = per_channel ? 1 : k / entry.variant->format.group_size, size = layout.scale_bytes;
  const auto* scale_bytes = static_cast<const uint8_t*>(scales);

  if (layout.row_scale_bytes) return {GEMMTUNE_INVALID_ARGUMENT, "gemmtune_pack_fp4 packs mxfp4 and nvfp4"};
  if (const gemmtune_status checked = check_buffers(layout, codes, scales, n, k, packed, packed_bytes); checked.code) {
    return checked;
  }
  if (!zeros != !format.zero_points) {
    return {GEMMTUNE_INVALID_ARGUMENT, "zeros must be given if the format has zero points, and else be null"};
  }
  if (!are_codes(codes, n * k, layout) || (zeros && !are_codes(zeros, n * groups, layout))) {
    return {GEMMTUNE_INVALID_ARGUMENT, "a code or a zero point has more bits than the format; give one in each byte"};
  }
  if (!give_finite_weights(scale_bytes, n * groups, layout)) {
    return {GEMMTUNE_INVALID_ARGUMENT, "a scale is NaN, infinite, or so large that a weight would overflow"};
  }

  std::memset(packed, 0, layout.bytes(n, k));
  const Int k_tiles = ceil_div(k, TILE_K);
  for (Int row = 0; row < n; row++) {
    for (Int k_tile = 0; k_tile < k_tiles; k_tile++) {
      uint8_t* tile = static_cast<uint8_t*>(packed) + (row / TILE_N * k_tiles + k_tile) * layout.tile_bytes;
      uint8_t* tile_scales = tile + layout.code_bytes();
      uint8_t* tile_zeros = tile_scales + layout.groups * TILE_N * size;
      const Int first = k_tile * TILE_K, first_group = per_channel ? 0 : k_tile * layout.groups;
      layout.put_codes(tile, row % TILE_N, 0, codes + row * k + first, min(TILE_K, k - first));
      for (Int group = 0; group < min(layout.groups, groups - first_group); group++) {
        const Int from = row * groups + first_group + group, to = group * TILE_N + row % TILE_N;
        std::memcpy(tile_scales + to * size, scale_bytes + from * size, size);
        if (zeros) tile_zeros[to] = zeros[from];
      }
    }
  }
  return OK;
}
