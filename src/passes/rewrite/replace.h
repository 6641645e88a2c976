#pragma once

#include <map>
#include <optional>

#include "passes/simplify/simplify.h"

namespace fusemm::passes {

/// A simplified copy of a graph with some instructions replaced. `write(match, renamed, target)` adds what stands for
/// one, or gives nothing to keep it. `renamed` has the place in `target` of each earlier instruction.
template <class Match, class Write>
ir::Graph replace(const ir::Graph& graph, const std::map<ir::NodeId, Match>& matches, const Write& write) {
  if (matches.empty()) return graph;
  ir::Graph target;
  ir::rebuild(graph, target, [&](ir::NodeId id, ir::Node node, const auto& renamed) {
    std::optional<ir::NodeId> written;
    if (const auto found = matches.find(id); found != matches.end()) written = write(found->second, renamed, target);
    return written ? *written : target.add(std::move(node));
  });
  return simplify(target);
}

}  // namespace fusemm::passes
