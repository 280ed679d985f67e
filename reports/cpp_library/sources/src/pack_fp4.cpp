// Packs MXFP4 and NVFP4. As in Python, each row's scales become factors of one float32 scale, without loss.
#include <algorithm>
#include <cmath>

#include "tables.h"

using namespace gemmtune::detail;

namespace {

constexpr gemmtune_status NAN_SCALE = {GEMMTUNE_INVALID_ARGUMENT, "a scale is NaN"};
constexpr int SIGN = 8, MAX_GROUP = 32;

// One row, from a checkpoint's tensors into its row of tiles.
struct RowPacker {
  const Layout& layout;
  const uint8_t *pairs, *scales;
  Int groups, group_size, row;
  uint8_t* tiles;

  int code(Int group, Int index) const { return pairs[(group * group_size + index) / 2] >> index % 2 * 4 & 0xf; }

  int largest_magnitude(Int group) const {
    int largest = 0;
    for (Int i = 0; i < group_size; i++) largest = std::max(largest, code(group, i) % SIGN);
    return largest;
  }

  // The codes take on `sign`, which is -1, 0 or 1.
  void put(Int group, int scale, int sign) const {
    uint8_t codes[MAX_GROUP], *tile = tiles + group / layout.groups * layout.tile_bytes;
    for (Int i = 0; i < group_size; i++) codes[i] = sign ? code(group, i) ^ (sign < 0 ? SIGN : 0) : 0;
    layout.put_codes(tile, row, group % layout.groups * group_size, codes, group_size);
    tile[layout.code_bytes() + (row / 2 * layout.groups + group % layout.groups) * 2 + row % 2] = scale;
  }
};

// Raises the exponents until the largest is bf16's. A group of zeros has no say in that.
gemmtune_status pack_mxfp4(const RowPacker& packer, float& row_scale) {
  constexpr int NOT_A_NUMBER = 255, TOP = 254, MIN_TOP = 96;
  constexpr float MAGNITUDES[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const auto exponent = [&](Int group) { return packer.largest_magnitude(group) ? packer.scales[group] : 0; };
  int top = MIN_TOP;
  for (Int group = 0; group < packer.groups; group++) {
    if (packer.scales[group] == NOT_A_NUMBER) return NAN_SCALE;
    if (std::isinf(std::ldexp(MAGNITUDES[packer.largest_magnitude(group)], packer.scales[group] - 127))) {
      return {GEMMTUNE_INVALID_ARGUMENT, "a scale is so large that a weight would overflow float32"};
    }
    top = std::max(top, exponent(group));
  }
  for (Int group = 0; group < packer.groups; group++) packer.put(group, exponent(group) + TOP - top, 1);
  row_scale = std::ldexp(1.f, top - 128);
  return OK;
}

// E4M3 times 2^7 becomes unsigned E5M3, which needs no subnormals. Signs and zeros go into the codes.
gemmtune_status pack_nvfp4(const RowPacker& packer, float tensor_scale, float& row_scale) {
  constexpr int NOT_A_NUMBER = 0x7f, SUBNORMALS[] = {0, 104, 112, 116, 120, 122, 124, 126}, NORMAL_OFFSET = 120;
  const float size = tensor_scale == 0 ? 1 : std::fabs(tensor_scale);
  if (!(size >= 0x1p-64f && size <= 0x1p64f)) {
    return {GEMMTUNE_INVALID_ARGUMENT, "a tensor scale must be zero, or from 2^-64 to 2^64 in size"};
  }
  for (Int group = 0; group < packer.groups; group++) {
    if (packer.scales[group] % 128 == NOT_A_NUMBER) return NAN_SCALE;
    const int magnitude = tensor_scale == 0 ? 0 : packer.scales[group] % 128;
    const int sign = magnitude == 0 ? 0 : (packer.scales[group] >= 128) == (tensor_scale < 0) ? 1 : -1;
    packer.put(group, magnitude < 8 ? SUBNORMALS[magnitude] : magnitude + NORMAL_OFFSET, sign);
  }
  row_scale = size * 0x1p7f;
  return OK;
}

}  // namespace

gemmtune_status gemmtune_pack_fp4(gemmtune_format format, const uint8_t* codes, const uint8_t* scales,
                                  const float* tensor_scales, int64_t n, int64_t k, void* packed, size_t packed_bytes) {
  const Entry entry = find_entry(format, 0, n, k);
  if (entry.status.code) return entry.status;
  const Layout& layout = entry.variant->layout;
  const bool is_mxfp4 = !std::strcmp(format.weights, "mxfp4");
  if (!layout.row_scale_bytes) return {GEMMTUNE_INVALID_ARGUMENT, "gemmtune_pack packs integer weights"};
  if (is_mxfp4 && tensor_scales) return {GEMMTUNE_INVALID_ARGUMENT, "mxfp4 has no tensor scale; pass null"};
  if (const gemmtune_status checked = check_buffers(layout, codes, scales, n, k, packed, packed_bytes); checked.code) {
    return checked;
  }

  std::memset(packed, 0, layout.bytes(n, k));
  const Int group_size = TILE_K / layout.groups, groups = k / group_size, row_bytes = layout.bytes(TILE_N, k);
  for (Int row = 0; row < ceil_div(n, TILE_N) * TILE_N; row++) {
    uint8_t* tiles = static_cast<uint8_t*>(packed) + row / TILE_N * row_bytes;
    float row_scale = 1;
    if (row < n) {
      const RowPacker packer = {layout, codes + row * k / 2, scales + row * groups, groups, group_size, row % TILE_N,
                                tiles};
      const gemmtune_status status = is_mxfp4 ? pack_mxfp4(packer, row_scale)
                                              : pack_nvfp4(packer, tensor_scales ? tensor_scales[row] : 1, row_scale);
      if (status.code) return status;
    }
    std::memcpy(tiles + row_bytes - layout.row_scale_bytes + row % TILE_N * sizeof row_scale, &row_scale,
                sizeof row_scale);
  }
  return OK;
}
