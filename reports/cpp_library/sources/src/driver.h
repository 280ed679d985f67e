// The CUDA driver, opened on first use, so that a program links and starts on a machine that has none.
#pragma once
#include "tables.h"

namespace gemmtune::detail {

// Makes a stream's context current for as long as it lives.
class Context {
 public:
  explicit Context(gemmtune_stream stream) : stream(stream), status(enter()) {}
  Context(const Context&) = delete;
  ~Context();

  // The most blocks of the kernel that a cluster may have here, once it is loaded.
  int max_cluster(const Kernel& kernel) const { return kernel.max_cluster[device].load(std::memory_order_acquire); }
  gemmtune_status load(Kernel& kernel) const;
  gemmtune_status launch(const Kernel& kernel, const Grid& grid, Argument& argument) const;

 private:
  gemmtune_stream stream;
  int device = 0;
  bool was_pushed = false;

  gemmtune_status enter();
  gemmtune_status load_now(Kernel& kernel) const;

 public:
  const gemmtune_status status;  // Nothing else may be used unless this is OK.
};

}  // namespace gemmtune::detail
