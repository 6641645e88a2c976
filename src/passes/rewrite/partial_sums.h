#pragma once

#include <span>

#include "ir/graph.h"

namespace fusemm::passes {

/// Where a graph multiplies group by group, scales the partial sums and adds them up, makes that one matmul of scaled
/// operands.
ir::Graph join_partial_sums(const ir::Graph& graph, std::span<const int> constants);

}  // namespace fusemm::passes
