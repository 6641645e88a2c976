#include "passes/fusion/attention_results.h"

#include <ranges>

namespace fusemm::passes {
namespace {

using ir::Op;

bool rearranges(const ir::Node& node) { return node.op == Op::Reshape || node.op == Op::Transpose; }

}  // namespace

std::map<NodeId, DType> absorbed_conversions(const ir::Graph& graph) {
  const std::vector<NodeId> users = ir::only_users(graph);
  const auto user_of_elements = [&](NodeId id) {
    do {
      id = users[id];
    } while (id >= 0 && rearranges(graph[id]));
    return id;
  };
  std::map<NodeId, DType> types;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeId user = graph[id].op == Op::Attention ? user_of_elements(id) : ir::kNoUser;
    if (user < 0 || graph[user].op != Op::Convert || !ir::is_half_or_single(graph[user].type.dtype)) continue;
    // A later step widens for nothing, and is better off with the narrow type.
    if (is_exact_conversion(graph, graph[user]) && user_of_elements(user) != ir::kOnlyResult) continue;
    for (NodeId each = id; each != users[user]; each = users[each]) types[each] = graph[user].type.dtype;
  }
  return types;
}

std::optional<View> attention_view(const ir::Node& attention, const Storage& storage, const Index& index) {
  const Shape& shape = attention.type.shape;
  const std::optional<plan::Access> access = storage.access(index);
  const auto strides = access ? plan::head_strides(*access, shape[2]) : std::nullopt;
  if (!strides) return std::nullopt;
  View view{shape, {strides->batch, strides->token, strides->head, strides->dimension}, access->base};
  view.strides.resize(shape.size());
  return view;
}

std::optional<Write> as_attention_write(const Planner& planner, const Write& write) {
  const ir::Graph& graph = planner.graph;
  Write moved = write;
  for (; rearranges(graph[moved.node]); moved.node = graph[moved.node].operands[0]) moved.through.push_back(moved.node);
  if (!ir::is_attention(graph[moved.node].op)) return std::nullopt;
  Index index = planner.schedule.placements[moved.node].home;
  for (const NodeId id : std::views::reverse(moved.through)) {
    if (graph[id].op != Op::Transpose) continue;
    index = project(graph[graph[id].operands[0]].type.shape, graph[id].dimensions(), index);
  }
  const std::optional<View> view = attention_view(graph[moved.node], write.storage, index);
  if (!view) return std::nullopt;
  moved.storage.view = *view;
  return moved;
}

}  // namespace fusemm::passes
