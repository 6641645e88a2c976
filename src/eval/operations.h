#pragma once

#include <span>

#include "ir/graph.h"

namespace fusemm::eval {

using Operands = std::span<const Tensor* const>;

/// What any node but a parameter gives. Element types are taken from the operands and from `node.type`.
Tensor evaluate_node(const ir::Node& node, Operands operands);

/// The same for a node that only moves data.
Tensor move_data(const ir::Node& node, Operands operands);

/// Dimension i of the result is dimension permutation[i] of `tensor`.
Tensor transposed(const Tensor& tensor, const ir::Dims& permutation);

}  // namespace fusemm::eval
