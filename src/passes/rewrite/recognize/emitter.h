#pragma once

#include "passes/rewrite/recognize/arrangement.h"
#include "passes/rewrite/recognize/tracer.h"

namespace fusemm::passes {

/// Adds instructions to the graph that takes the place of `source`.
struct Emitter {
  const ir::Graph& source;
  const std::vector<NodeId>& renamed;
  ir::Graph& target;
  std::string name;
  bool has_failed = false;  ///< Then what has been added has the right types, but must not be used.

  TensorType type_of(NodeId id) const { return target[id].type; }
  NodeId add(ir::Op op, std::vector<NodeId> operands, TensorType type = {}, ir::Attributes attributes = {});
  NodeId filled(const TensorType& type, host::Scalar value);
  NodeId apply(ir::Op op, NodeId x, host::Scalar y) { return add(op, {x, filled(type_of(x), y)}); }
  NodeId convert(NodeId x, DType dtype) { return add(ir::Op::Convert, {x}, {dtype}); }
  /// Saturates. Of integers for which all below 0 mean the same.
  NodeId as_s32(NodeId x);
  /// The place at each point of `digits`.
  NodeId view(const Place& place, const Digits& digits, const Shape& shape);
};

}  // namespace fusemm::passes
