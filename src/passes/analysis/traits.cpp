#include "passes/analysis/traits.h"

#include <algorithm>

#include "ir/layout.h"
#include "passes/analysis/index.h"
#include "passes/analysis/numbers.h"

namespace fusemm::passes {
namespace {

using ir::Op;

constexpr int kMaxDepth = 200;
// An instruction whose tree has more than kCheap nodes is computed at no more than kMaxUses different indices.
constexpr int kCheap = 32;
constexpr std::size_t kMaxUses = 8;

bool keeps_size(Op op) { return ir::is_pointwise(op) || op == Op::Reshape || op == Op::Transpose || op == Op::Reverse; }

bool expands(const ir::Graph& graph, const ir::Node& node) {
  return node.op == Op::Broadcast && node.type.elements() > graph[node.operands[0]].type.elements();
}

class Analysis {
 public:
  Analysis(const ir::Graph& graph, std::span<const int> constants)
      : graph_(graph), traits_(graph.size()), depth_(graph.size()), cost_(graph.size()), uses_(graph.size()) {
    for (const NodeId parameter : graph.parameters()) traits_[parameter].varies = true;
    for (const int index : constants) traits_[graph.parameters()[index]] = {.is_constant = true, .is_weight = true};
  }

  std::vector<Traits> run() {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      find_form(id);
      if (!graph_[id].operands.empty()) find_constancy(id);
      find_depth(id);
    }
    for (const ir::Result& result : graph_.results()) uses_[result.node] = {0};
    for (NodeId id = graph_.size(); id-- > 0;) {
      mark_operands(id);
      count_uses(id);
    }
    return std::move(traits_);
  }

 private:
  template <class Test>
  bool any_operand(NodeId id, Test test) const {
    return std::ranges::any_of(graph_[id].operands, [&](NodeId operand) { return test(operand, traits_[operand]); });
  }
  bool any_operand(NodeId id, bool Traits::* flag) const {
    return any_operand(id, [&](NodeId, const Traits& traits) { return traits.*flag; });
  }

  void find_form(NodeId id) {
    const ir::Node& node = graph_[id];
    Traits& traits = traits_[id];
    traits.origin = node.op == Op::Reshape ? traits_[node.operands[0]].origin : id;
    if (node.op == Op::Constant) traits.uniform = uniform_value(node.literal());
    if (is_view(node.op)) traits.uniform = traits_[node.operands[0]].uniform;
    const bool inherits = (is_view(node.op) || ir::is_pointwise(node.op)) &&
                          !any_operand(id, [](NodeId, const Traits& operand) { return !operand.is_broadcast; });
    traits.is_broadcast = inherits || expands(graph_, node) || node.op == Op::Iota || traits.uniform;
  }

  void find_constancy(NodeId id) {
    const ir::Node& node = graph_[id];
    Traits& traits = traits_[id];
    const bool reduces = node.op == Op::Reduce;
    const bool from_weight = reduces ? traits_[node.operands[0]].is_weight : any_operand(id, &Traits::is_weight);
    traits.varies = any_operand(id, &Traits::varies) || has_own_kernel(node.op) || (reduces && !from_weight);
    traits.is_constant = !traits.varies && any_operand(id, &Traits::is_constant);
    const bool has_fixed_size = node.op == Op::Gather
                                    ? traits_[node.operands[0]].is_weight && traits_[node.operands[1]].is_weight
                                    : reduces || keeps_size(node.op) || node.op == Op::Pad;
    traits.is_weight = traits.is_constant && from_weight && has_fixed_size;
    traits.is_dequantized = traits.is_weight && !reduces && bits_of(node.type.dtype) > 8 &&
                            any_operand(id, [&](NodeId operand, const Traits& source) {
                              const DType dtype = graph_[operand].type.dtype;
                              const bool is_code = bits_of(dtype) <= 8 && dtype != DType::Pred;
                              return source.is_dequantized || (source.is_weight && is_code);
                            });
  }

  void find_depth(NodeId id) {
    const ir::Node& node = graph_[id];
    if (has_own_kernel(node.op)) return;
    const int own = node.op == Op::Reshape ? 0 : 1;
    for (const NodeId operand : node.operands) {
      depth_[id] = std::max(depth_[id], depth_[operand] + own);
      cost_[id] = std::min(cost_[id] + cost_[operand], kCheap);
    }
    cost_[id] = is_contraction(graph_, node) ? 1 : cost_[id] + own;
    if (depth_[id] >= kMaxDepth || std::ssize(node.operands) >= kMostConcatenated) {
      traits_[id].is_deep = true;
      depth_[id] = cost_[id] = 0;
    }
  }

  void mark_operands(NodeId id) {
    const ir::Node& node = graph_[id];
    if (has_own_kernel(node.op)) return;
    const bool inspects = ir::is_comparison(node.op) || node.op == Op::Bitcast || node.op == Op::IsFinite;
    const int64_t spread = std::max(traits_[id].spreads_to, expands(graph_, node) ? node.type.elements() : 0);
    for (const NodeId operand : node.operands) {
      Traits& traits = traits_[operand];
      traits.keeps_rounding = traits.keeps_rounding || inspects || traits_[id].keeps_rounding;
      if (node.op != Op::Reduce) traits.spreads_to = std::max(traits.spreads_to, spread);
    }
  }

  // A use is a path of index changes from a result, and has a number. Only the first kMaxUses + 1 are kept.
  void count_uses(NodeId id) {
    const ir::Node& node = graph_[id];
    Traits& traits = traits_[id];
    std::vector<int> uses = std::move(uses_[id]);
    if (uses.empty()) return;
    traits.is_shared = uses.size() > kMaxUses && cost_[id] > kCheap && !is_view(node.op) && node.type.elements() > 1;
    const bool is_computed_once =
        traits.is_shared || traits.is_deep || is_contraction(graph_, node) || node.type.elements() == 1;
    if (is_computed_once) uses.resize(1);
    for (const NodeId operand : node.operands) {
      std::vector<int>& known = uses_[operand];
      for (int use : uses) {
        if (!ir::is_pointwise(node.op) && node.op != Op::Reshape) use = ++last_use_;
        if (known.size() <= kMaxUses && std::ranges::find(known, use) == known.end()) known.push_back(use);
      }
    }
  }

  const ir::Graph& graph_;
  std::vector<Traits> traits_;
  std::vector<int> depth_;
  std::vector<int> cost_;
  std::vector<std::vector<int>> uses_;
  int last_use_ = 0;
};

}  // namespace

std::vector<Traits> analyze(const ir::Graph& graph, std::span<const int> constants) {
  return Analysis(graph, constants).run();
}

bool is_exact_conversion(const ir::Graph& graph, const ir::Node& node) {
  return node.op == Op::Convert && holds(node.type.dtype, graph[node.operands[0]].type.dtype);
}

int64_t reduced_count(const ir::Graph& graph, const ir::Node& reduce) {
  return product_of(ir::pick(graph[reduce.operands[0]].type.shape, reduce.get<ir::ReduceAttributes>().dimensions));
}

std::optional<NodeId> find_source(const ir::Graph& graph, NodeId id, const std::function<bool(NodeId)>& is_wanted) {
  constexpr std::size_t kReach = 48;
  std::vector<NodeId> seen{id};
  for (std::size_t i = 0; i < std::min(seen.size(), kReach); ++i) {
    const ir::Node& node = graph[seen[i]];
    if (is_wanted(seen[i])) return seen[i];
    if (!ir::is_pointwise(node.op) && node.op != Op::Reshape) continue;
    for (const NodeId operand : node.operands) {
      if (std::ranges::count(seen, operand) == 0) seen.push_back(operand);
    }
  }
  return std::nullopt;
}

bool is_contraction(const ir::Graph& graph, const ir::Node& node) {
  return has_own_kernel(node.op) || (node.op == Op::Reduce && reduced_count(graph, node) > 1);
}

bool is_wide_maximum(const ir::Node& reduce) {
  return reduce.type.dtype == DType::S64 && reduce.get<ir::ReduceAttributes>().combiner == Op::Maximum;
}

bool fits_grid_maximum(const ir::Node& reduce) {
  const Op combiner = reduce.get<ir::ReduceAttributes>().combiner;
  return (combiner == Op::Maximum || combiner == Op::Minimum) && holds(DType::F32, reduce.type.dtype);
}

}  // namespace fusemm::passes
