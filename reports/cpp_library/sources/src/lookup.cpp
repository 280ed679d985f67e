#include <algorithm>
#include <utility>

#include "tables.h"

namespace gemmtune::detail {
namespace {

const Variant* find_variant(const gemmtune_format& format, Int k) {
  for (const Variant& each : variants) {
    const bool row_is_group = format.group_size == PER_CHANNEL && (k & (k - 1)) == 0 && (k & each.row_group_sizes);
    if (each.format.group_size == (row_is_group ? k : format.group_size) &&
        each.format.zero_points == (format.zero_points != 0) && !std::strcmp(each.format.weights, format.weights) &&
        !std::strcmp(each.format.dtype, format.dtype)) {
      return &each;
    }
  }
  return nullptr;
}

}  // namespace

Entry find_entry(const gemmtune_format& format, Int m, Int n, Int k) {
  if (m < 0 || m > MAX_M || n < 1 || n > MAX_SIDE || k < 1 || k > MAX_SIDE || m * n > MAX_OUTPUTS) {
    return {SIZE_OUT_OF_RANGE};
  }
  const Variant* variant = format.weights && format.dtype ? find_variant(format, k) : nullptr;
  if (!variant) return {FORMAT_NOT_EXPORTED};
  if (k % format.group_size) return {{GEMMTUNE_INVALID_ARGUMENT, "k must be a multiple of the group size"}};

  const auto is_before = [&](const Shape& shape) { return std::pair(shape.n, shape.k) < std::pair(n, k); };
  const Shape* tuned = std::partition_point(variant->tuned.begin(), variant->tuned.end(), is_before);
  if (tuned != variant->tuned.end() && tuned->n == n && tuned->k == k) return {OK, variant, tuned, true};
  const Span<Shape>& others = variant->fallbacks[n % 2];
  const auto covers = [&](const Shape& shape) { return n <= shape.n && k <= shape.k; };
  return {OK, variant, std::find_if(others.begin(), others.end(), covers), false};
}

const Row& Entry::row(Int m) const {
  return *std::partition_point(shape->rows.begin(), shape->rows.end(), [&](const Row& row) { return row.m_max < m; });
}

}  // namespace gemmtune::detail

using namespace gemmtune::detail;

gemmtune_status gemmtune_find_config(gemmtune_format format, int64_t m, int64_t n, int64_t k, gemmtune_config* config) {
  const Entry entry = find_entry(format, m, n, k);
  if (entry.status.code) return entry.status;
  if (!config) return {GEMMTUNE_INVALID_ARGUMENT, "config is null"};
  const Row& row = entry.row(m);
  *config = {row.kernel->instance, row.kbatch, entry.is_tuned};
  return OK;
}
