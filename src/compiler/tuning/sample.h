#pragma once

#include <span>

#include "compiler/memory.h"
#include "compiler/task.h"

namespace fusemm::compiler {

/// As much of a task as the CPU computes in a moment: the corner at its origin, or all of a small one.
class Sample {
 public:
  explicit Sample(const Task& task);

  bool is_whole() const { return cut_ == 0; }

  /// Computes the corner on the CPU, and writes it over that part of the outputs among `buffers`.
  /// An output that needs points outside the corner, such as a whole tensor's amax, stays as it is.
  void overwrite(std::span<const Memory> buffers) const;

 private:
  Task corner_;
  plan::Axes cut_ = 0;
};

}  // namespace fusemm::compiler
