#pragma once

#include "passes/rewrite/recognize/mask.h"

namespace fusemm::passes {

/// Attention as a graph spells it out. Which part of a line is the request, the token or the head is still open.
struct Spelling {
  Point extent{};  ///< How many lines, keys and dimensions there are.
  NodeId first_matmul = 0, second_matmul = 0;
  Place query, keys, values;
  Place result;  ///< The last instruction that belongs to it.
  Mask mask;
  double soft_cap = 0;
  Factors score_factors, value_factors;
};

/// The attention whose second matmul this is, with the softmax as the operand on `side`.
/// `users` is from ir::only_users.
std::optional<Spelling> spelling_at(const ir::Graph& graph, const std::vector<NodeId>& users, NodeId dot, int side);

}  // namespace fusemm::passes
