#include "passes/rewrite/split_norms.h"

#include <algorithm>

#include "ir/layout.h"
#include "passes/analysis/index.h"
#include "passes/analysis/numbers.h"
#include "passes/analysis/traits.h"
#include "passes/rewrite/replace.h"
#include "plan/features.h"

namespace fusemm::passes {
namespace {

using ir::Op;

constexpr int64_t kRun = plan::kEpilogueBlock;
constexpr int64_t kMostRuns = 128;  // Each is a load for every row of the second matmul.

// A matmul's first operand, as gains * x * row_factor.
struct Norm {
  std::vector<NodeId> factors;  // All but the row's.
  NodeId row_factor = 0, sum = 0;
  bool divides = false;
};

// A norm's sum, or the matmul that reads the norm.
struct Part {
  NodeId id = 0;
  Norm norm;
};

class Finder {
 public:
  Finder(const ir::Graph& graph, int64_t most_tokens)
      : graph_(graph), most_tokens_(most_tokens), is_needed_(graph.size()) {
    for (const ir::Result& result : graph.results()) is_needed_[past_conversions(result.node)] = true;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (graph[id].op == Op::Dot || past_conversions(id) != id) continue;
      for (const NodeId operand : graph[id].operands) is_needed_[past_conversions(operand)] = true;
    }
  }

  std::optional<Norm> find(const ir::Node& dot) const {
    const TensorType& type = graph_[dot.operands[0]].type;
    const auto& attributes = dot.get<ir::DotAttributes>();
    // Without its row factor, f16 could overflow on the outliers of a residual stream, or lose its small values.
    if (type.dtype != DType::BF16 || !ir::is_float(dot.type.dtype) || attributes.grouped != ir::Grouped::No ||
        !attributes.lhs_batch.empty() || attributes.lhs_contracting != Dims{std::ssize(type.shape) - 1}) {
      return std::nullopt;
    }
    // A step must then compute the whole norm anyway, as for a router and its experts.
    if (is_needed_[past_conversions(dot.operands[0])]) return std::nullopt;
    const int64_t k = type.shape.back();
    if (k <= kRun || k % kRun != 0 || k > kRun * kMostRuns || type.elements() / k > most_tokens_ ||
        type.elements() == 0)
      return std::nullopt;
    std::optional<Norm> norm;
    std::vector<NodeId> factors;
    constexpr std::size_t kMostFactors = 4;
    for (std::vector<std::pair<NodeId, bool>> stack{{dot.operands[0], false}}; !stack.empty();) {
      const auto [id, divides] = stack.back();
      stack.pop_back();
      const ir::Node& node = graph_[past_conversions(id)];
      if (const std::optional<NodeId> sum = norm ? std::nullopt : sum_behind(past_conversions(id), k)) {
        norm = {.row_factor = id, .sum = *sum, .divides = divides};
      } else if (divides || factors.size() + stack.size() > kMostFactors) {
        return std::nullopt;
      } else if (node.op == Op::Multiply || node.op == Op::Divide) {
        stack.insert(stack.end(), {{node.operands[0], false}, {node.operands[1], node.op == Op::Divide}});
      } else {
        factors.push_back(id);
      }
    }
    if (!norm || factors.empty()) return std::nullopt;
    norm->factors = std::move(factors);
    return norm;
  }

 private:
  // Through reshapes, and through the roundings to bf16 that fusion may skip.
  NodeId past_conversions(NodeId id) const {
    const auto is_passed = [&](const ir::Node& node) {
      return node.op == Op::Reshape || (node.op == Op::Convert && ir::holds(node.type.dtype, DType::BF16) &&
                                        ir::is_wide_float(graph_[node.operands[0]].type.dtype) &&
                                        graph_[node.operands[0]].type.dtype != DType::F16);
    };
    while (is_passed(graph_[id])) id = graph_[id].operands[0];
    return id;
  }

  std::optional<NodeId> source(NodeId id, Op op) const {
    return find_source(graph_, id, [&](NodeId each) { return graph_[each].op == op; });
  }

  // For a factor that is the same along each row of `k`: the sum of squares of a matmul's rows that it comes from.
  std::optional<NodeId> sum_behind(NodeId factor, int64_t k) const {
    const ir::Node& node = graph_[factor];
    if (node.op != Op::Broadcast || node.type.shape.back() != k ||
        std::ranges::count(node.dimensions(), std::ssize(node.type.shape) - 1) != 0) {
      return std::nullopt;
    }
    const std::optional<NodeId> id = source(node.operands[0], Op::Reduce);
    if (!id) return std::nullopt;
    const ir::Node& sum = graph_[*id];
    const Shape& shape = graph_[sum.operands[0]].type.shape;
    const bool sums_rows = sum.get<ir::ReduceAttributes>() == ir::ReduceAttributes{{std::ssize(shape) - 1}, Op::Add};
    // Where squares are finite, the matmul has room for the unscaled values. A softmax's terms could overflow it.
    const ir::Node& term = graph_[past_conversions(sum.operands[0])];
    const bool is_square = term.op == Op::Multiply && term.operands[0] == term.operands[1];
    const bool fits = sums_rows && is_square && shape.back() == k && sum.type.dtype == DType::F32;
    return fits && source(sum.operands[0], Op::Dot) ? id : std::nullopt;
  }

  const ir::Graph& graph_;
  int64_t most_tokens_;
  std::vector<bool> is_needed_;  // By something other than a matmul.
};

class Writer {
 public:
  Writer(const ir::Node& node, const std::vector<NodeId>& renamed, ir::Graph& target)
      : node_(node), renamed_(renamed), target_(target), name_(node.name) {}

  NodeId sum_by_runs() {
    const NodeId terms = renamed_[node_.operands[0]];
    const int64_t rows = node_.type.elements(), runs = target_[terms].type.shape.back() / kRun;
    const NodeId zero = target_.add(scalar_constant(DType::F32, 0.0));
    const NodeId sums =
        add(Op::Reduce, {reshaped(terms, {rows, runs, kRun}), zero}, {}, ir::ReduceAttributes{{2}, Op::Add});
    NodeId total =
        add(Op::Broadcast, {renamed_[node_.operands[1]]}, {DType::F32, {rows, 1}}, ir::DimensionAttributes{});
    for (int64_t run = 0; run < runs; ++run) total = add(Op::Add, {total, column(sums, run)});
    return reshaped(total, node_.type.shape);
  }

  NodeId scaled_afterwards(const Norm& norm) {
    ir::Node dot = node_;
    for (NodeId& operand : dot.operands) operand = renamed_[operand];
    const Shape shape = target_[dot.operands[0]].type.shape;
    const auto widened = [&](NodeId id) { return add(Op::Convert, {renamed_[id]}, {DType::F32}); };
    name_ = target_[dot.operands[0]].name;
    std::optional<NodeId> product;
    for (const NodeId factor : norm.factors) {
      const NodeId next = reshaped(widened(factor), shape);
      product = product ? add(Op::Multiply, {*product, next}) : next;
    }
    dot.operands[0] = add(Op::Convert, {product.value()}, {DType::BF16});
    dot.type.dtype = DType::F32;
    name_ = node_.name;

    const int64_t rows = product_of(shape) / shape.back();
    const NodeId factors = reshaped(column(reshaped(widened(norm.row_factor), {rows, shape.back()}), 0), {rows});
    const TensorType flat{DType::F32, {rows, dot.type.elements() / rows}};
    const NodeId spread = reshaped(add(Op::Broadcast, {factors}, flat, ir::DimensionAttributes{{0}}), dot.type.shape);
    return add(Op::Convert, {add(norm.divides ? Op::Divide : Op::Multiply, {target_.add(std::move(dot)), spread})},
               {node_.type.dtype});
  }

 private:
  NodeId add(Op op, std::vector<NodeId> operands, TensorType type = {}, ir::Attributes attributes = {}) {
    return ir::add_inferred(target_, {op, std::move(type), std::move(operands), std::move(attributes), name_});
  }
  NodeId reshaped(NodeId x, Shape shape) { return add(Op::Reshape, {x}, {target_[x].type.dtype, std::move(shape)}); }
  NodeId column(NodeId matrix, int64_t index) {
    return add(Op::Slice, {matrix}, {},
               ir::SliceAttributes{{0, index}, {target_[matrix].type.shape[0], index + 1}, {1, 1}});
  }

  const ir::Node& node_;
  const std::vector<NodeId>& renamed_;
  ir::Graph& target_;
  std::string name_;  // Of what is being added.
};

}  // namespace

ir::Graph split_norms(const ir::Graph& graph, int64_t most_tokens) {
  const Finder finder(graph, most_tokens);
  std::map<NodeId, Part> parts;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    const bool is_candidate = node.op == Op::Dot && node.type.elements() > 0 && node.type.dtype != DType::F64;
    if (const std::optional<Norm> norm = is_candidate ? finder.find(node) : std::nullopt) {
      for (const NodeId part : {id, norm->sum}) parts[part] = {part, *norm};
    }
  }
  return replace(graph, parts, [&](const Part& part, const std::vector<NodeId>& renamed, ir::Graph& target) {
    Writer writer(graph[part.id], renamed, target);
    return part.id == part.norm.sum ? writer.sum_by_runs() : writer.scaled_afterwards(part.norm);
  });
}

}  // namespace fusemm::passes
