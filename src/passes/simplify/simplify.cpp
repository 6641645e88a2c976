#include "passes/simplify/simplify.h"

#include <functional>
#include <string_view>

#include "ir/graph.h"
#include "passes/analysis/numbers.h"
#include "passes/analysis/tables.h"
#include "passes/simplify/rewriter.h"

namespace fusemm::passes {
namespace {

using ir::NodeId;
using ir::Op;

// Rules that add instructions apply to those in turn, but only so far.
constexpr int kMaxNesting = 8;

// Equal instructions have equal keys.
class Key {
 public:
  explicit Key(const ir::Node& node) : numbers{static_cast<int64_t>(node.op), static_cast<int64_t>(node.type.dtype)} {
    append(node.type.shape);
    append(ir::Dims(node.operands.begin(), node.operands.end()));
    std::visit(*this, node.attributes);
  }

  void operator()(const auto& /*attributes*/) {}
  void operator()(const ir::ParameterAttributes& parameter) { numbers.push_back(parameter.index); }
  void operator()(const ir::DimensionAttributes& attributes) { append(attributes.dimensions); }
  void operator()(const ir::SliceAttributes& slice) { append(slice.start); }
  void operator()(const ir::PadAttributes& pad) { append(pad.low); }
  void operator()(const ir::ConstantAttributes& constant) {
    const auto bytes = constant.value->bytes();
    const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    numbers.push_back(static_cast<int64_t>(std::hash<std::string_view>()(text)));
  }

  std::vector<int64_t> numbers;

 private:
  void append(const ir::Dims& values) { numbers.insert(numbers.end(), values.begin(), values.end()); }
};

// How often the results and the instructions that they need use each instruction.
std::vector<int> count_uses(const ir::Graph& graph) {
  std::vector<int> uses(graph.size());
  for (const ir::Result& result : graph.results()) ++uses[result.node];
  for (NodeId id = graph.size(); id-- > 0;) {
    for (const NodeId operand : graph[id].operands) uses[operand] += uses[id] > 0 ? 1 : 0;
  }
  return uses;
}

// Hands `add` each parameter and each instruction that is used, with its operands renamed for `target`.
template <class Add>
void copy_live(const ir::Graph& source, const std::vector<int>& uses, ir::Graph& target, Add add) {
  ir::rebuild(source, target, [&](NodeId id, ir::Node node, const auto& /*renamed*/) {
    return uses[id] > 0 || node.op == Op::Parameter ? add(source[id], std::move(node)) : -1;
  });
}

}  // namespace

NodeId Rewriter::add(ir::Node node) {
  Rewrite rewritten;
  if (depth_ < kMaxNesting) {
    ++depth_;
    if (ir::is_pointwise(node.op)) rewritten = rewrite_pointwise(node);
    if (ir::is_data_movement(node.op)) rewritten = rewrite_movement(node);
    --depth_;
  }
  if (node.op == Op::Constant && !node.type.shape.empty()) {
    if (const auto value = uniform_value(node.literal())) {
      rewritten = spread(node, intern(scalar_constant(node.type.dtype, *value)));
    }
  }
  return rewritten ? *rewritten : intern(std::move(node));
}

NodeId Rewriter::intern(ir::Node node) {
  std::vector<NodeId>& alike = known_[Key(node).numbers];
  for (const NodeId id : alike) {
    const ir::Node& other = graph[id];
    if (other.type == node.type && other.operands == node.operands && other.attributes == node.attributes) return id;
  }
  return alike.emplace_back(graph.add(std::move(node)));
}

NodeId Rewriter::derive(const ir::Node& from, Op op, std::vector<NodeId> operands, TensorType type,
                        ir::Attributes attributes) {
  ir::Node node{op, std::move(type), std::move(operands), std::move(attributes), from.name};
  node.type = ir::infer_type(graph, node);
  return add(std::move(node));
}

NodeId Rewriter::spread(const ir::Node& like, NodeId scalar) {
  if (like.type.shape.empty()) return scalar;
  return intern({Op::Broadcast, like.type, {scalar}, ir::DimensionAttributes{}, like.name});
}

Rewriter::Rewrite Rewriter::scalar_of(NodeId id) const {
  if (graph[id].op == Op::Broadcast) id = graph[id].operands[0];
  return graph[id].type.shape.empty() ? Rewrite(id) : std::nullopt;
}

std::optional<host::Scalar> Rewriter::constant_of(NodeId id) const {
  const Rewrite scalar = scalar_of(id);
  if (!scalar || graph[*scalar].op != Op::Constant) return std::nullopt;
  return host::element_of(graph[*scalar].literal(), 0);
}

const Index& Rewriter::table_of(NodeId id) {
  const auto [place, is_new] = tables_.try_emplace(id);
  if (is_new) place->second = tabulate(graph, id);
  return place->second;
}

ir::Graph simplify(const ir::Graph& graph) {
  const std::vector<int> uses = count_uses(graph);
  Rewriter rewriter;
  copy_live(graph, uses, rewriter.graph, [&](const ir::Node& original, ir::Node node) {
    const bool slices_matmul =
        node.op == Op::Slice && graph[original.operands[0]].op == Op::Dot && uses[original.operands[0]] == 1;
    return slices_matmul ? rewriter.add_sliced_matmul(node) : rewriter.add(std::move(node));
  });
  ir::Graph live;
  copy_live(rewriter.graph, count_uses(rewriter.graph), live,
            [&](const ir::Node& /*original*/, ir::Node node) { return live.add(std::move(node)); });
  return live;
}

}  // namespace fusemm::passes
