#pragma once

#include <span>

#include "ir/graph.h"

namespace fusemm::eval {

/// Gives the reference's value to each element of `outputs` that depends on a masked row of a matmul, so that a
/// comparison passes over it.
void overwrite_unspecified(const ir::Graph& graph, std::span<const Tensor> inputs, std::span<Tensor> outputs);

}  // namespace fusemm::eval
