#pragma once

#include <span>

#include "ir/graph.h"
#include "tests/support/expected.h"

// How the bounds of a node follow from those of its operands. `value` is what the reference gives for the node.
namespace fusemm::test {

using Bounds = Expected::Bounds;
using ExpectedOperands = std::span<const Expected* const>;

/// The error that an operation may add of its own.
struct Slack {
  double relative = 0;
  double absolute = 0;
};

Bounds pointwise_bounds(const ir::Node& node, const Tensor& value, ExpectedOperands operands, Slack slack);
Bounds movement_bounds(const ir::Node& node, ExpectedOperands operands);
Bounds reduce_bounds(const ir::Node& node, const Tensor& value, ExpectedOperands operands);

/// The errors of a matmul, each as a share of what it applies to.
struct DotSlack {
  double term = 0;    ///< The deviation of each term's own error.
  double random = 0;  ///< The most that summing adds by chance, of the terms' Euclidean norm.
  double biased = 0;  ///< The most that truncating takes off the sum.
};

/// Terms err independently, so their errors add in quadrature. The worst case would be too wide to find anything.
Bounds dot_bounds(const ir::Node& node, const Tensor& value, ExpectedOperands operands, DotSlack slack);

/// Both for the result and for the log-sum-exp. On a GPU the probabilities are rounded to 16 bits.
Expected expected_attention(const ir::Node& node, ExpectedOperands operands, bool on_gpu);

}  // namespace fusemm::test
