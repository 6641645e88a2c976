#pragma once

#include <vector>

#include "compiler/lowering.h"
#include "compiler/memory.h"

namespace fusemm::compiler {

/// Every buffer of a plan, on the device, with random parameters. A buffer exists from its first use to its last.
class Workbench {
 public:
  explicit Workbench(const Lowering& lowering);

  /// In the order of the task's buffers.
  std::vector<Memory> buffers_of(const Call& call);
  /// Runs a call to its end, so that later ones find what it leaves. Calls come in the plan's order.
  void run(const Call& call, const plan::Candidate& candidate, const plan::Launcher& launcher);

 private:
  Memory make_buffer(const plan::Buffer& buffer) const;

  const Lowering& lowering_;
  std::vector<Memory> buffers_;
  std::vector<const Call*> last_use_;
};

std::vector<void*> pointers_to(std::span<const Memory> buffers);

}  // namespace fusemm::compiler
