#pragma once

#include "passes/analysis/index.h"

namespace fusemm::passes {

/// Evaluates a small table of integers or predicates that depends on no parameter, such as `iota / 128`, and gives its
/// values as a function of their row-major position, which is the variable Column. Unknown for all other instructions,
/// and for values that no sum of digits gives.
Index tabulate(const ir::Graph& graph, NodeId table);

}  // namespace fusemm::passes
