#pragma once

#include <vector>

#include "fusemm/graph.h"
#include "ir/graph.h"

// Between the public Graph and Value and the graph inside them.

namespace fusemm {

/// Valid until `graph` next changes.
const ir::Graph& ir_of(const Graph& graph);
Graph graph_from(ir::Graph graph);

namespace ir {

NodeId node_of(const Value& value);
/// Valid until it next changes.
const Graph& graph_of(const Value& value);
/// The graph inside, for changing it.
Graph& edit(fusemm::Graph& graph);

/// Appends a node exactly as given. Its type is inferred, as by infer_type.
Value emit(fusemm::Graph& graph, Node node);
/// The same, in the graph of `sibling`.
Value emit_beside(const Value& sibling, Node node);
/// The same, in the graph of the operands, of which there must be at least one.
Value emit(Op op, const std::vector<Value>& operands, Attributes attributes = {}, TensorType type = {});

/// A value as it is, or a number as a scalar of the graph and element type of `model`.
Value value_like(const Value& model, const ValueOrNumber& given);
/// A constant in the graph of `sibling`.
Value constant_beside(const Value& sibling, Tensor tensor);
/// Counts of any integer type as the S32 that grouped matmuls take.
Value narrowed_counts(const Value& counts);
/// The builder's reductions, from any initial value.
Value reduce(Op combiner, const Value& x, const Value& initial, const Axes& axes, bool keep_axes);

}  // namespace ir
}  // namespace fusemm
