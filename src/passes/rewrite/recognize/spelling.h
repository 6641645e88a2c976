#pragma once

#include "passes/rewrite/recognize/softmax.h"
#include "passes/rewrite/recognize/span.h"

namespace fusemm::passes {

/// A head, or a part of one, with so many dimensions.
struct Head {
  Place place;
  int64_t size = 0;
};

/// The product of a query and the keys, times the factors.
struct Scores {
  std::vector<Head> query;  ///< Its parts, end to end.
  Head keys;
  Factors factors;
  std::vector<NodeId> matmuls;
};

/// Attention as a graph spells it out. Which part of a line is the request, the token or the head is still open.
struct Spelling {
  Point extent{};  ///< How many lines and keys there are, and how many dimensions a value has.
  NodeId second_matmul = 0;
  Scores scores;
  double soft_cap = 0;
  Mask mask;
  Span span;
  std::optional<Terms> sink;
  Place values;
  Factors result_factors;
  Place result;  ///< The last instruction that belongs to it.
};

/// The attention whose second matmul this is, with the softmax as the operand on `side`.
/// `users` is from ir::only_users.
std::optional<Spelling> spelling_at(const ir::Graph& graph, const std::vector<NodeId>& users, NodeId dot, int side);

}  // namespace fusemm::passes
