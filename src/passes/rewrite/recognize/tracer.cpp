#include "passes/rewrite/recognize/tracer.h"

#include "passes/analysis/numbers.h"

namespace fusemm::passes {

using ir::Op;

void Factors::include(const Factors& more) {
  number *= more.number;
  others.insert(others.end(), more.others.begin(), more.others.end());
}

Op Tracer::op_of(const Place& place) { return calls_left_-- > 0 ? graph[place.node].op : Op::Parameter; }

Place Tracer::operand(const Place& place, int which) const {
  const ir::Node& node = graph[place.node];
  return {node.operands[which], is_view(node.op) ? source_of(graph, place.node, place.index) : place.index};
}

Place Tracer::behind_views(Place place) {
  for (Op op = op_of(place); op == Op::Reshape || op == Op::Transpose || op == Op::Broadcast; op = op_of(place)) {
    place = operand(place, 0);
  }
  return place;
}

Place Tracer::behind_roundings(Place place) {
  place = behind_views(place);
  while (op_of(place) == Op::Convert && ir::is_wide_float(dtype_of(place)) &&
         ir::is_float(dtype_of(operand(place, 0)))) {
    place = behind_views(operand(place, 0));
  }
  return place;
}

std::optional<Switch> Tracer::as_switch(Place place) {
  while (is_view(op_of(place))) place = operand(place, 0);
  const ir::Node& node = graph[place.node];
  if (node.op == Op::Constant && node.type.elements() == 1) {
    const host::Scalar value = host::element_of(node.literal(), 0);
    return Switch{std::nullopt, value, value};
  }
  if (ir::is_pointwise(op_of(place))) {
    if (auto result = apply_to_switches(place)) return result;
  }
  if (node.type.dtype != DType::Pred) return std::nullopt;
  return Switch{place, int64_t{1}, int64_t{0}};
}

std::optional<Switch> Tracer::apply_to_switches(const Place& place) {
  const ir::Node& node = graph[place.node];
  std::optional<Place> condition;
  std::vector<host::Scalar> yes;
  std::vector<host::Scalar> no;
  for (const NodeId id : node.operands) {
    const auto part = as_switch({id, place.index});
    if (!part || (condition && part->condition && condition != part->condition)) return std::nullopt;
    if (part->condition) condition = part->condition;
    yes.push_back(part->yes);
    no.push_back(part->no);
  }
  const DType last = graph[node.operands.back()].type.dtype;
  return Switch{condition, host::apply(node.op, node.type.dtype, last, yes),
                host::apply(node.op, node.type.dtype, last, no)};
}

std::optional<double> Tracer::as_number(const Place& place) {
  const auto value = as_switch(place);
  return value && !value->condition ? std::optional(host::to_double(value->yes)) : std::nullopt;
}

Factors Tracer::as_factors(const Place& place, bool divides) {
  if (const auto number = as_number(place)) return {.number = divides ? 1 / *number : *number};
  const Place inner = behind_roundings(place);
  const Op op = ir::is_wide_float(dtype_of(inner)) ? op_of(inner) : Op::Parameter;
  if (op != Op::Multiply && op != Op::Divide && op != Op::Negate) return {.others = {{inner, divides}}};
  Factors all = as_factors(operand(inner, 0), divides);
  all.include(op == Op::Negate ? Factors{.number = -1} : as_factors(operand(inner, 1), divides != (op == Op::Divide)));
  return all;
}

}  // namespace fusemm::passes
