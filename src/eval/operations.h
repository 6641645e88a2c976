#pragma once

#include <span>

#include "host/matmul.h"
#include "ir/graph.h"

namespace fusemm::eval {

using Operands = std::span<const Tensor* const>;

/// What any node but a parameter gives. Element types are taken from the operands and from `node.type`.
Tensor evaluate_node(const ir::Node& node, Operands operands);

/// The same for a node that only moves data.
Tensor move_data(const ir::Node& node, Operands operands);

struct Attended {
  Tensor output;       ///< In the node's type. All zeros unless it is Op::Attention.
  Tensor log_sum_exp;  ///< F32, or F64 if the node is.
};
/// Both results of a node of decode attention.
Attended attend(const ir::Node& node, Operands operands);

/// As host::deal_rows.
std::vector<host::RowRange> deal_rows(const Tensor& counts, int64_t rows, bool masked);

/// Dimension i of the result is dimension permutation[i] of `tensor`.
Tensor transposed(const Tensor& tensor, const ir::Dims& permutation);

}  // namespace fusemm::eval
