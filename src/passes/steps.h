#pragma once

#include "passes/planner.h"

namespace fusemm::passes {

/// Each adds the step for one task, after any small steps that feed it.
void add_matmul(Planner& planner, const Task& task);
void add_attention(Planner& planner, const Task& task);
void add_map(Planner& planner, const Task& task);

/// The distinct notes of a task's writes.
std::vector<std::string> notes_of(const Task& task);

/// Multiplies each accumulator once by all that is the same along a row, and once by all that is the same down a
/// column.
plan::Expression combine_scales(const plan::Expression& epilogue);

/// Where a graph multiplies group by group, scales the partial sums and adds them up, makes that one product of scaled
/// operands.
ir::Graph join_partial_sums(const ir::Graph& graph, std::span<const int> constants);

/// Rewrites what no single step does well: sums of S64, long reductions with few results, row-groups, and attention
/// over an empty cache. Gives attention the type that its result is converted to.
ir::Graph expand(const ir::Graph& graph);

/// Moves run steps off the constant parameters, gives operands the layouts that the target's kernels need, and puts
/// the buffers in their final order.
void pack(plan::Plan& plan, const FuseOptions& options);

}  // namespace fusemm::passes
