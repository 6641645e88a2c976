#pragma once

#include "passes/steps/operand.h"

namespace fusemm::passes {

/// The tokens of a grouped matmul, read where they lie, if they are `take(tokens, rows, 0)` and so are their scales.
std::optional<Side> read_gathered(Planner& planner, Walker& walker, const Dequantization& parts, const Point& extent);

}  // namespace fusemm::passes
