#pragma once

#include "passes/dequantization.h"

// What grouped products add to fusion.
namespace fusemm::passes {

/// Finds the counts of `dot` in memory, or has them put there. Empty unless it is grouped.
std::optional<plan::Groups> read_groups(Planner& planner, Walker& walker, const ir::Node& dot);

}  // namespace fusemm::passes
