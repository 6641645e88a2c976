#pragma once

#include <span>
#include <vector>

#include "compiler/lowering.h"

namespace fusemm::compiler {

/// Where the temporaries and the scratch of a list of calls lie in the workspace.
struct Placement {
  std::vector<int64_t> temporaries;  ///< By the plan's BufferId.
  std::vector<int64_t> scratch;      ///< By call.
  int64_t workspace_bytes = 0;
  int64_t state_bytes = 0;
};

/// A temporary holds its place from the first call that touches it to the last; scratch, for one call.
/// That is enough with PDL too, since a kernel waits for all before it until it touches either.
Placement place(const Lowering& lowering, std::span<const Call> calls);

}  // namespace fusemm::compiler
