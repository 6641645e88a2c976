#include "passes/rewrite/recognize/mask.h"

#include <algorithm>

namespace fusemm::passes {
namespace {

using ir::Op;

// Either may hold. That is one condition if it follows from the other, as `slot < length` does from a full ring.
std::optional<Affine> either(const std::optional<Affine>& first, const std::optional<Affine>& second) {
  if (!first || !second) return std::nullopt;
  if (first->is_at_least(*second)) return first;
  return second->is_at_least(*first) ? second : std::nullopt;
}

}  // namespace

bool Mask::require(Tracer& tracer, const Place& predicate, bool wanted) {
  const auto value = tracer.as_switch(predicate);
  if (!value) return false;
  const bool if_true = (host::to_double(value->yes) != 0) == wanted;
  if (!value->condition || value->yes == value->no) return if_true;

  const Place& place = *value->condition;
  const auto operand = [&](int which) { return tracer.operand(place, which); };
  const Op op = tracer.op_of(place);
  if (op == (if_true ? Op::And : Op::Or))
    return require(tracer, operand(0), if_true) && require(tracer, operand(1), if_true);
  if (!place.varies_with(kKey)) {
    of_lines.emplace(place, if_true);
    return true;
  }
  const auto margin_at = [&](int which, bool holds) { return margin_of(tracer, operand(which), holds); };
  std::optional<Affine> margin = op == Op::And || op == Op::Or ? either(margin_at(0, if_true), margin_at(1, if_true))
                                                               : margin_of(tracer, place, if_true);
  for (int side = 1; op == Op::Select && side <= 2; ++side) {
    const auto other = tracer.as_number(operand(3 - side));
    if (other == (if_true ? 0 : 1))
      return require(tracer, operand(0), side == 1) && require(tracer, operand(side), if_true);
    if (other) margin = either(margin_at(0, side != 1), margin_at(side, if_true));
  }
  if (margin) margins.insert(*margin);
  return margin.has_value();
}

bool Mask::agrees_with(const Mask& other) const {
  return margins == other.margins && std::ranges::includes(of_lines, other.of_lines) && is_finite == other.is_finite &&
         (!is_finite || predicates == other.predicates);
}

}  // namespace fusemm::passes
