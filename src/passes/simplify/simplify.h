#pragma once

#include "ir/graph.h"

namespace fusemm::passes {

/// Removes dead code and common subexpressions, folds scalar constants and applies exact identities.
/// The results keep every bit, the instructions keep their names, and unused parameters stay.
ir::Graph simplify(const ir::Graph& graph);

}  // namespace fusemm::passes
