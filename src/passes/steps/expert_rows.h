#pragma once

#include "passes/steps/dequantization.h"

// What grouped matmuls add to fusion.
namespace fusemm::passes {

/// Finds the counts of `dot` in memory, or has them put there. Empty unless it is grouped.
std::optional<plan::ExpertRows> read_expert_rows(Planner& planner, Walker& walker, const ir::Node& dot);

}  // namespace fusemm::passes
