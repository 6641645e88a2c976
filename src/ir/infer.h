#pragma once

#include "ir/graph.h"

namespace fusemm::ir {

/// The type of a node that is about to join `graph`. Throws an Error if its operands and attributes do not fit.
/// What they leave open is taken from `node.type`: the element type of convert, bitcast, dot and attention; the
/// shape of broadcast, reshape and dynamic-slice; both for parameter and iota.
TensorType infer_type(const Graph& graph, const Node& node);

/// Sets the node's type by infer_type and adds it.
NodeId add_inferred(Graph& graph, Node node);

}  // namespace fusemm::ir
