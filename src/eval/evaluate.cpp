#include "eval/evaluate.h"

#include <algorithm>
#include <optional>

#include "eval/operations.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm {

void eval::check_inputs(const ir::Graph& graph, std::span<const Tensor> inputs) {
  if (inputs.size() != graph.parameters().size()) {
    fail("evaluate: the graph has {} parameters, but {} inputs were given", graph.parameters().size(), inputs.size());
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const TensorType& expected = graph[graph.parameters()[i]].type;
    if (inputs[i].type() != expected) {
      fail("evaluate: input {} is {}, but its parameter is {}", i, to_string(inputs[i].type()), to_string(expected));
    }
    ir::check_codes(inputs[i], format("evaluate: input {}", i));
  }
}

std::vector<ir::NodeId> eval::last_uses(const ir::Graph& graph) {
  std::vector<ir::NodeId> last(graph.size(), -1);
  for (const ir::Result& result : graph.results()) last[result.node] = graph.size();
  for (ir::NodeId id = graph.size() - 1; id >= 0; --id) {
    if (last[id] < 0) continue;
    for (const ir::NodeId operand : graph[id].operands) last[operand] = std::max(last[operand], id);
  }
  return last;
}

std::vector<Tensor> eval::evaluate(const ir::Graph& graph, std::span<const Tensor> inputs) {
  check_inputs(graph, inputs);
  const std::vector<ir::NodeId> last = last_uses(graph);
  std::vector<std::optional<Tensor>> computed(graph.size());
  std::vector<const Tensor*> values(graph.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) values[graph.parameters()[i]] = &inputs[i];

  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (last[id] < 0 || node.op == ir::Op::Parameter) continue;
    std::vector<const Tensor*> operands;
    for (const ir::NodeId operand : node.operands) operands.push_back(values[operand]);
    values[id] = &computed[id].emplace(evaluate_node(node, operands));
    for (const ir::NodeId operand : node.operands) {
      if (last[operand] == id) computed[operand].reset();
    }
  }

  std::vector<Tensor> results;
  for (const ir::Result& result : graph.results()) results.push_back(*values[result.node]);
  return results;
}

std::vector<Tensor> evaluate(const Graph& graph, std::span<const Tensor> inputs) {
  return eval::evaluate(ir_of(graph), inputs);
}

}  // namespace fusemm
