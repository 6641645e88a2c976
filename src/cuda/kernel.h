#pragma once

#include <array>
#include <memory>

#include "cuda/jit.h"

namespace fusemm::cuda {

struct LaunchShape {
  std::array<unsigned, 3> grid{1, 1, 1};
  unsigned threads = 128;
  unsigned cluster = 1;  ///< Blocks to a cluster, along x.
  unsigned shared_bytes = 0;
  bool pdl = false;       ///< Programmatic dependent launch.
  bool wants_l1 = false;  ///< Whether the L1 cache should keep what shared memory does not need.
};

/// A kernel for the current device, allowed all the dynamic shared memory there is. It belongs to no context, and so
/// runs in that of its stream. Copies share the module.
class Kernel {
 public:
  explicit Kernel(const std::shared_ptr<const Cubin>& cubin);

  /// `arguments` points to each of the kernel's arguments in turn.
  void launch(const LaunchShape& shape, void** arguments, void* stream) const;
  /// How many clusters of this shape the current context runs at once. Throws if it has no room for one.
  int max_active_clusters(const LaunchShape& shape) const;

 private:
  struct Module;
  std::shared_ptr<const Module> module_;
};

}  // namespace fusemm::cuda
