#include "passes/fusion/pairs.h"

#include <algorithm>

#include "passes/analysis/index.h"

namespace fusemm::passes {
namespace {

// A residual stream gathers ever more matmuls, and partners are close to each other.
constexpr std::size_t kRemembered = 8;

std::optional<int> shared_side(const ir::Graph& graph, const std::vector<Traits>& traits, const ir::Node& first,
                               const ir::Node& second) {
  const auto precision = [](const ir::Node& dot) { return dot.get<ir::DotAttributes>().precision; };
  if (first.type != second.type || precision(first) != precision(second)) return std::nullopt;
  const bool is_grouped = grouping_of(first) != ir::Grouped::No;
  if (grouping_of(first) != grouping_of(second) || (is_grouped && first.operands[2] != second.operands[2])) {
    return std::nullopt;
  }
  for (const int side : {0, 1}) {
    if (is_grouped && side == 1) break;  // The counts are about the rows of a.
    const NodeId shared = first.operands[side];
    const NodeId own = first.operands[1 - side];
    const NodeId other = second.operands[1 - side];
    // A weight is always the kernel's b, and only a is shared.
    const bool shares_weight = traits[shared].is_constant && !(traits[own].is_constant && traits[other].is_constant);
    if (shared == second.operands[side] && !shares_weight && graph[own].type.dtype == graph[other].type.dtype &&
        operand_dimensions(graph, first, side) == operand_dimensions(graph, second, side)) {
      return side;
    }
  }
  return std::nullopt;
}

}  // namespace

std::map<NodeId, Partner> find_partners(const ir::Graph& graph, const std::vector<Traits>& traits,
                                        const FusionLimits& limits) {
  std::map<NodeId, Partner> partners;
  // For each instruction, the matmuls without a partner that it is made of element by element.
  std::vector<std::vector<NodeId>> sources(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    std::vector<NodeId>& met = sources[id];
    if (node.op == ir::Op::Dot && limit_of(limits, id).why_single.empty()) met = {id};
    if (!keeps_elements(node.op)) continue;
    const auto meet = [&](NodeId dot) {
      if (partners.contains(dot) || std::ranges::count(met, dot) != 0) return;
      for (const NodeId earlier : met) {
        const auto side = shared_side(graph, traits, graph[earlier], graph[dot]);
        if (!side) continue;
        partners[earlier] = {dot, *side};
        partners[dot] = {earlier, *side};
        std::erase(met, earlier);
        return;
      }
      met.push_back(dot);
    };
    for (const NodeId operand : node.operands) std::ranges::for_each(sources[operand], meet);
    std::ranges::sort(met, std::greater<>());
    met.resize(std::min(met.size(), kRemembered));
  }
  return partners;
}

}  // namespace fusemm::passes
