#include "readers/arg_reduction.h"

#include <algorithm>
#include <cmath>

#include "fusemm/ops.h"
#include "host/scalar.h"
#include "ir/public.h"

namespace fusemm::readers {
namespace {

using ir::NodeId;
using ir::Op;

bool only_compares_and_chooses(const ir::Graph& region) {
  const DType number = region[0].type.dtype;
  for (NodeId id = 0; id < region.size(); ++id) {
    const auto& [op, type, operands, attributes, name] = region[id];
    const bool is_logic = type.dtype == DType::Pred && (op == Op::And || op == Op::Or || op == Op::Not);
    const bool is_exact = op == Op::Convert && ir::is_float(number) && ir::holds(type.dtype, number);
    if (!is_logic && !is_exact && !ir::is_comparison(op) && op != Op::Select && op != Op::Parameter) return false;
  }
  return true;
}

std::vector<host::Scalar> evaluate(const ir::Graph& region, const std::array<double, 4>& arguments) {
  std::vector<host::Scalar> values;
  for (NodeId id = 0; id < region.size(); ++id) {
    const ir::Node& node = region[id];
    std::vector<host::Scalar> operands;
    for (const NodeId operand : node.operands) operands.push_back(values[operand]);
    values.push_back(node.op == Op::Parameter
                         ? host::convert(arguments.at(id), node.type.dtype)
                         : host::apply(node.op, node.type.dtype, region[node.operands.back()].type.dtype, operands));
  }
  return values;
}

// A region that only compares and chooses depends on nothing but the order of its arguments, so these cases are all.
// Between two NaN, XLA's own choice depends on the order of the reduction.
bool chooses(Op combiner, const ir::Graph& region, std::span<const NodeId> combined) {
  const double best = combiner == Op::Maximum ? 1 : 0, other = 1 - best;
  std::vector<std::array<double, 4>> winner_first{{best, 2, other, 3}, {best, 3, other, 2}, {best, 2, best, 3}};
  if (ir::is_float(region[0].type.dtype))
    winner_first.insert(winner_first.end(), {{NAN, 2, best, 3}, {NAN, 3, best, 2}});
  return std::ranges::all_of(winner_first, [&](const std::array<double, 4>& pairs) {
    const auto wins = [&](const std::array<double, 4>& arguments) {
      const std::vector<host::Scalar> values = evaluate(region, arguments);
      const double number = host::to_double(values[combined[0]]);
      return (std::isnan(pairs[0]) ? std::isnan(number) : number == pairs[0]) &&
             host::to_double(values[combined[1]]) == pairs[1];
    };
    return wins(pairs) && wins({pairs[2], pairs[3], pairs[0], pairs[1]});
  });
}

bool counts_along(const Value& indices, int64_t dimension) {
  const ir::Graph& graph = ir::graph_of(indices);
  const ir::Node* node = &graph[ir::node_of(indices)];
  for (; node->op == Op::Broadcast; node = &graph[node->operands[0]])
    dimension = std::ranges::find(node->dimensions(), dimension) - node->dimensions().begin();
  return node->op == Op::Iota && node->dimensions()[0] == dimension && ir::holds(indices.dtype(), DType::S32);
}

bool is_constant(const Value& scalar, host::Scalar value) {
  const ir::Node& node = ir::graph_of(scalar)[ir::node_of(scalar)];
  return node.op == Op::Constant && host::element_of(node.literal(), 0) == value;
}

}  // namespace

std::optional<std::vector<Value>> lower_arg_reduction(std::span<const Value> operands, const ir::Dims& dimensions,
                                                      const ir::Graph& region, std::span<const NodeId> combined) {
  if (operands.size() != 4 || dimensions.size() != 1 || dimensions[0] < 0 || !only_compares_and_chooses(region) ||
      operands[0].shape() != operands[1].shape() || !counts_along(operands[1], dimensions[0]) ||
      !is_constant(operands[3], int64_t{0})) {
    return std::nullopt;
  }
  const Value& x = operands[0];
  for (const Op combiner : {Op::Maximum, Op::Minimum}) {
    if (!is_constant(operands[2], host::identity_of(combiner, x.dtype())) || !chooses(combiner, region, combined))
      continue;
    const Value reversed = combiner == Op::Maximum ? x : ir::is_float(x.dtype()) ? -x : ~x;
    return {{ir::reduce(combiner, x, operands[2], dimensions, /*keep_axes=*/false),
             convert(argmax(reversed, dimensions[0]), operands[1].dtype())}};
  }
  return std::nullopt;
}

}  // namespace fusemm::readers
