#include <cmath>

#include "passes/analysis/numbers.h"
#include "passes/simplify/rewriter.h"

namespace fusemm::passes {

using ir::NodeId;
using ir::Op;

Rewriter::Rewrite Rewriter::rewrite_pointwise(const ir::Node& node) {
  for (const auto rule :
       {&Rewriter::fold, &Rewriter::apply_identity, &Rewriter::compute_before_broadcast, &Rewriter::make_clamp}) {
    if (const Rewrite rewritten = (this->*rule)(node)) return rewritten;
  }
  return std::nullopt;
}

Rewriter::Rewrite Rewriter::fold(const ir::Node& node) {
  std::vector<host::Scalar> operands;
  for (const NodeId operand : node.operands) {
    const auto value = constant_of(operand);
    if (!value) return std::nullopt;
    operands.push_back(*value);
  }
  const DType dtype = node.type.dtype;
  ir::Node folded =
      scalar_constant(dtype, host::apply(node.op, dtype, graph[node.operands.back()].type.dtype, operands));
  folded.name = node.name;
  return spread(node, intern(std::move(folded)));
}

// op(broadcast(a), broadcast(b)) is broadcast(op(a, b)), which leaves work on scales at the size of the scales.
Rewriter::Rewrite Rewriter::compute_before_broadcast(const ir::Node& node) {
  NodeId model = node.operands[0];
  for (const NodeId operand : node.operands) {
    if (graph[operand].op != Op::Broadcast) return std::nullopt;
    if (scalar_of(operand)) continue;
    if (!scalar_of(model) && graph[model].attributes != graph[operand].attributes) return std::nullopt;
    model = operand;
  }
  const ir::Node broadcast = graph[model];
  ir::Node small = node;
  small.type.shape = graph[broadcast.operands[0]].type.shape;
  for (NodeId& operand : small.operands) {
    ir::Node like = graph[operand];
    like.type.shape = small.type.shape;
    operand = scalar_of(operand) ? spread(like, like.operands[0]) : like.operands[0];
  }
  return derive(broadcast, Op::Broadcast, {add(std::move(small))}, node.type, broadcast.attributes);
}

// Whether x op id is x for every x. Adding +0 is not so: it changes -0.
bool Rewriter::is_neutral(Op op, NodeId id) const {
  const auto value = constant_of(id);
  if (!value) return false;
  const DType dtype = graph[id].type.dtype;
  const double number = host::to_double(*value);
  switch (op) {
    case Op::Multiply:
    case Op::Divide: return number == 1;
    case Op::Add: return number == 0 && (std::signbit(number) || !ir::is_float(dtype));
    case Op::Subtract: return number == 0 && !std::signbit(number);
    case Op::Maximum:
    case Op::Minimum:
    case Op::And:
    case Op::Or:
    case Op::Xor: return *value == host::identity_of(op, dtype);
    default: return false;
  }
}

bool Rewriter::is_non_negative(NodeId id) const {
  const ir::Node& node = graph[graph[id].op == Op::Reshape ? graph[id].operands[0] : id];
  const auto is_floor = [&](NodeId bound) {
    const auto value = constant_of(bound);
    return value && !std::signbit(host::to_double(*value));
  };
  switch (node.op) {
    case Op::Abs:
    case Op::Exp:
    case Op::Logistic: return true;
    case Op::Maximum: return is_floor(node.operands[0]) || is_floor(node.operands[1]);
    case Op::Clamp: return is_floor(node.operands[0]) && is_floor(node.operands[2]);
    default: return ir::is_unsigned(node.type.dtype);
  }
}

Rewriter::Rewrite Rewriter::apply_identity(const ir::Node& node) {
  const NodeId x = node.operands[0];
  if (node.operands.size() == 2) {
    const NodeId y = node.operands[1];
    if (is_neutral(node.op, y)) return x;
    const bool commutes = node.op != Op::Subtract && node.op != Op::Divide;
    return commutes && is_neutral(node.op, x) ? Rewrite(y) : std::nullopt;
  }
  if (node.op == Op::Select) {
    const Index& condition = table_of(graph[x].op == Op::Broadcast ? graph[x].operands[0] : x);
    if (condition.is_constant()) return node.operands[condition.base() != 0 ? 1 : 2];
  }
  if ((node.op == Op::Convert || node.op == Op::Bitcast) && graph[x].type == node.type) return x;
  if (node.op == Op::Abs && is_non_negative(x)) return x;
  if (graph[x].operands.empty()) return std::nullopt;
  const Op inner = graph[x].op;
  const NodeId source = graph[x].operands[0];
  const bool has_sign = ir::info(node.type.dtype).has_sign;
  if (node.op == Op::Negate && inner == Op::Negate && has_sign) return source;
  const bool skips = (node.op == Op::Abs && inner == Op::Negate && has_sign) ||
                     (node.op == Op::Convert && inner == Op::Convert &&
                      can_skip_conversion(graph[source].type.dtype, graph[x].type.dtype, node.type.dtype));
  return skips ? Rewrite(derive(node, node.op, {source}, node.type)) : std::nullopt;
}

// minimum(high, maximum(low, x)) is a clamp by definition. The other nesting is one only if low < high.
Rewriter::Rewrite Rewriter::make_clamp(const ir::Node& node) {
  if (node.op != Op::Minimum && node.op != Op::Maximum) return std::nullopt;
  const auto bound_first = [&](const ir::Node& extreme) {
    const auto& operands = extreme.operands;
    return scalar_of(operands[1]) && !constant_of(operands[0]) ? std::pair(operands[1], operands[0])
                                                               : std::pair(operands[0], operands[1]);
  };
  const auto [outer, rest] = bound_first(node);
  if (graph[rest].op != (node.op == Op::Minimum ? Op::Maximum : Op::Minimum)) return std::nullopt;
  const auto [inner, x] = bound_first(graph[rest]);
  if (!scalar_of(outer) || !scalar_of(inner)) return std::nullopt;
  if (node.op == Op::Minimum) return derive(node, Op::Clamp, {inner, x, outer});
  const auto low = constant_of(outer);
  const auto high = constant_of(inner);
  return low && high && *low < *high ? Rewrite(derive(node, Op::Clamp, {outer, x, inner})) : std::nullopt;
}

}  // namespace fusemm::passes
