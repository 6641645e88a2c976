#pragma once

#include "ir/graph.h"
#include "passes/fusion/options.h"

namespace fusemm::passes {

/// Replaces each plain spelling of decode attention (dot, scale, mask, softmax, dot) by the operation.
ir::Graph recognize_attention(const ir::Graph& graph, const FuseOptions& options);

}  // namespace fusemm::passes
