#pragma once

#include "ir/graph.h"

namespace fusemm::passes {

/// Replaces each plain spelling of decode attention (dot, scale, mask, softmax, dot) by the operation.
ir::Graph recognize_attention(const ir::Graph& graph);

}  // namespace fusemm::passes
