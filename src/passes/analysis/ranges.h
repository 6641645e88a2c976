#pragma once

#include <vector>

#include "passes/analysis/numbers.h"

namespace fusemm::passes {

/// Bounds on the elements of each instruction, by its index. Where nothing better is known, and for floats, they are
/// `range_of` its type.
std::vector<Range> find_ranges(const ir::Graph& graph);

}  // namespace fusemm::passes
