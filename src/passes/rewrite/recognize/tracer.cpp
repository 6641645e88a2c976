#include "passes/rewrite/recognize/tracer.h"

#include <algorithm>

#include "ir/layout.h"
#include "passes/analysis/numbers.h"

namespace fusemm::passes {
namespace {

using ir::Op;

// Along one dimension of a tensor, counted from a corner.
Index coordinate_of(const ir::Graph& graph, const Place& place, const Dims& corner, int64_t dimension) {
  return project(graph[place.node].type.shape, {dimension}, place.index) - corner[dimension];
}

// The place within a part of its tensor that starts at `corner`, if it never leaves that.
std::optional<Place> within(const ir::Graph& graph, const Place& place, NodeId part, const Dims& corner) {
  const Shape& shape = graph[part].type.shape;
  View view{graph[place.node].type.shape, ir::row_major_strides(shape)};
  for (int64_t d = 0; d < std::ssize(shape); ++d) {
    if (corner[d] == 0 && shape[d] == view.shape[d]) continue;
    const Index at = coordinate_of(graph, place, corner, d);
    if (!at.is_known() || at.least() < 0 || at.most() >= shape[d]) return std::nullopt;
    view.base -= corner[d] * view.strides[d];
  }
  return Place{part, view.offset(place.index)};
}

// Whether it never enters that part.
bool is_beside(const ir::Graph& graph, const Place& place, NodeId part, const Dims& corner) {
  return std::ranges::any_of(ir::all_dimensions(std::ssize(corner)), [&](int64_t d) {
    const Index at = coordinate_of(graph, place, corner, d);
    return at.is_known() && (at.most() < 0 || at.least() >= graph[part].type.shape[d]);
  });
}

}  // namespace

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

Place Tracer::behind_slices(Place place) {
  for (place = behind_views(place); op_of(place) == Op::Slice;) place = behind_views(operand(place, 0));
  return place;
}

// Of a concatenation or a pad: the element of its operand, if all that the place reads lies in one.
std::optional<Place> Tracer::in_one_part(const Place& place) {
  const ir::Node& node = graph[place.node];
  if ((node.op != Op::Concatenate && node.op != Op::Pad) || op_of(place) != node.op) return std::nullopt;
  if (node.op == Op::Pad) {
    const auto& pad = node.get<ir::PadAttributes>();
    if (std::ranges::any_of(pad.interior, [](int64_t gap) { return gap != 0; })) return std::nullopt;
    if (is_beside(graph, place, node.operands[0], pad.low)) return Place{node.operands[1]};
    return within(graph, place, node.operands[0], pad.low);
  }
  const int64_t dimension = node.dimensions()[0];
  for (Dims corner(node.type.shape.size(), 0); const NodeId part : node.operands) {
    if (auto element = within(graph, place, part, corner)) return element;
    corner[dimension] += graph[part].type.shape[dimension];
  }
  return std::nullopt;
}

Place Tracer::behind_roundings(Place place) {
  for (;;) {
    place = behind_views(place);
    const Op op = op_of(place);
    const bool rounds =
        op == Op::Convert && ir::is_wide_float(dtype_of(place)) && ir::is_float(dtype_of(operand(place, 0)));
    const auto source = rounds || (op == Op::Slice && place.varies_with(kKey)) ? operand(place, 0) : in_one_part(place);
    if (!source) return place;
    place = *source;
  }
}

std::optional<Switch> Tracer::as_switch(Place place) {
  while (is_view(op_of(place))) place = operand(place, 0);
  if (const auto part = in_one_part(place)) return as_switch(*part);
  const ir::Node& node = graph[place.node];
  if (node.op == Op::Constant && node.type.elements() == 1) {
    const host::Scalar value = host::element_of(node.literal(), 0);
    return Switch{std::nullopt, value, value};
  }
  if (ir::is_pointwise(op_of(place))) {
    if (!applied_.contains(place)) applied_.emplace(place, apply_to_switches(place));
    if (applied_.at(place)) return applied_.at(place);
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
