#include "ir/graph.h"

#include <algorithm>

#include "ir/layout.h"
#include "support/text.h"

namespace fusemm::ir {

NodeId Graph::add(Node node) {
  if (const TensorType inferred = infer_type(*this, node); inferred != node.type) {
    fail("{} gives {}, not {}", name_of(node.op), to_string(inferred), to_string(node.type));
  }
  const NodeId id = size();
  if (auto* parameter = std::get_if<ParameterAttributes>(&node.attributes)) {
    parameter->layout = complete_layout(node.type, std::move(parameter->layout));
    const auto index_of = [&](NodeId other) { return nodes_[other].get<ParameterAttributes>().index; };
    const auto place = std::ranges::lower_bound(parameters_, parameter->index, {}, index_of);
    if (place != parameters_.end() && index_of(*place) == parameter->index) {
      fail("parameter {} is declared twice", parameter->index);
    }
    parameters_.insert(place, id);
    if (node.name.empty()) node.name = format("arg{}", parameter->index);
  }
  if (node.name.empty()) node.name = format("{}.{}", name_of(node.op), id);
  nodes_.push_back(std::move(node));
  return id;
}

void Graph::add_result(NodeId node, Layout layout) {
  if (node < 0 || node >= size()) fail("result {} is not in the graph", results_.size());
  const TensorType& type = nodes_[node].type;
  layout = complete_layout(type, std::move(layout));
  if (may_overlap(type.shape, layout.strides)) {
    fail("result {}: strides [{}] make {} overlap itself", results_.size(), join(layout.strides, ","), to_string(type));
  }
  results_.push_back({node, std::move(layout)});
}

void Graph::verify_parameters() const {
  for (int i = 0; i < std::ssize(parameters_); ++i) {
    const int index = nodes_[parameters_[i]].get<ParameterAttributes>().index;
    if (index != i) fail("there is a parameter {} but no parameter {}", index, i);
  }
}

std::vector<NodeId> only_users(const Graph& graph) {
  std::vector<NodeId> users(graph.size(), kNoUser);
  const auto use = [&](NodeId id, NodeId user) { users[id] = users[id] == kNoUser ? user : kManyUsers; };
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) use(operand, id);
  }
  for (const Result& result : graph.results()) use(result.node, kOnlyResult);
  return users;
}

}  // namespace fusemm::ir
