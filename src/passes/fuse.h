#pragma once

#include "ir/graph.h"
#include "passes/fusion/options.h"

namespace fusemm::passes {

/// Turns any graph, best a simplified one, into steps.
/// The plan's buffers start with one for each parameter, then one for each result, both in order.
plan::Plan fuse(const ir::Graph& graph, const FuseOptions& options);

}  // namespace fusemm::passes
