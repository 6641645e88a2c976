#pragma once

#include <map>
#include <optional>
#include <vector>

#include "passes/simplify/simplify.h"

namespace fusemm::passes {

/// A simplified copy of a graph with some instructions replaced. `write(match, renamed, target)` adds what stands for
/// one, or gives nothing to keep it. `renamed` has the place in `target` of each earlier instruction.
template <class Match, class Write>
ir::Graph replace(const ir::Graph& graph, const std::map<ir::NodeId, Match>& matches, const Write& write) {
  if (matches.empty()) return graph;
  ir::Graph target;
  target.name = graph.name;
  std::vector<ir::NodeId> renamed;
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    std::optional<ir::NodeId> written;
    if (const auto found = matches.find(id); found != matches.end()) written = write(found->second, renamed, target);
    ir::Node node = graph[id];
    for (ir::NodeId& operand : node.operands) operand = renamed[operand];
    renamed.push_back(written ? *written : target.add(std::move(node)));
  }
  for (const ir::Result& result : graph.results()) target.add_result(renamed[result.node], result.layout);
  return simplify(target);
}

}  // namespace fusemm::passes
