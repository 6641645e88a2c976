#pragma once

#include <span>
#include <vector>

#include "fusemm/evaluate.h"
#include "ir/graph.h"

namespace fusemm::eval {

/// The results of a graph. It computes only what they need, and frees each value after its last use.
std::vector<Tensor> evaluate(const ir::Graph& graph, std::span<const Tensor> inputs);

/// Throws an Error unless there is one input of the right type for each parameter.
void check_inputs(const ir::Graph& graph, std::span<const Tensor> inputs);

/// For each node, the last node that needs it on the way to a result: `graph.size()` for a result, -1 if none does.
std::vector<ir::NodeId> last_uses(const ir::Graph& graph);

/// Gives the reference's value to each element of `outputs` that depends on a masked row of a matmul, so that a
/// comparison passes over it.
void overwrite_unspecified(const ir::Graph& graph, std::span<const Tensor> inputs, std::span<Tensor> outputs);

}  // namespace fusemm::eval
