#pragma once

#include "passes/fusion/planner.h"

namespace fusemm::passes {

/// Each adds the step for one task, after any small steps that feed it.
void add_matmul(Planner& planner, const Task& task);
void add_attention(Planner& planner, const Task& task);
void add_scatter(Planner& planner, const Task& task);
void add_route(Planner& planner, const Task& task);
void add_map(Planner& planner, const Task& task);

/// Multiplies each accumulator once by all that is the same along a row, and once by all that is the same down a
/// column.
plan::Expression combine_scales(const plan::Expression& epilogue);

}  // namespace fusemm::passes
