#pragma once

#include "ir/graph.h"

namespace fusemm::passes {

/// Rewrites what no single step does well: sums of S64, long reductions with few results, row-groups, and attention
/// over an empty cache.
ir::Graph expand(const ir::Graph& graph, bool batch_invariant);

}  // namespace fusemm::passes
