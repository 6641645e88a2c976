#include "passes/rewrite/recognize/mask.h"

#include <algorithm>

#include "ir/layout.h"
#include "passes/analysis/numbers.h"

namespace fusemm::passes {
namespace {

using ir::Op;

// Whether a type holds the positions without wrapping around. The limit also keeps our own products from overflowing.
bool fits(const Affine& value, DType dtype) {
  const Range range{static_cast<double>(value.fixed.least()), static_cast<double>(value.fixed.most())};
  return value.fixed.is_known() && range_of(DType::S32).contains(range) && range_of(dtype).contains(range) &&
         std::ranges::all_of(value.terms, [](const auto& term) { return std::abs(term.second) <= INT32_MAX; });
}

// A constant that rises evenly along each dimension, as NumPy's arange does.
Index ramp_of(const Tensor& tensor, const Index& index) {
  const Shape& shape = tensor.type().shape;
  const Dims inner = ir::row_major_strides(shape);
  for (int64_t i = 0; i < tensor.type().elements(); ++i) {
    if (std::abs(tensor.at(i)) > INT32_MAX) return Index::unknown();
  }
  const auto at = [&](int64_t i) { return static_cast<int64_t>(tensor.at(i)); };
  View ramp{.shape = shape, .base = at(0)};
  for (std::size_t d = 0; d < shape.size(); ++d) ramp.strides.push_back(shape[d] > 1 ? at(inner[d]) - at(0) : 0);
  for (int64_t i = 0; i < tensor.type().elements(); ++i) {
    int64_t expected = ramp.base;
    for (std::size_t d = 0; d < shape.size(); ++d) expected += i / inner[d] % shape[d] * ramp.strides[d];
    if (at(i) != expected) return Index::unknown();
  }
  return ramp.offset(index);
}

Affine affine_of(Tracer& tracer, const Place& start);

std::optional<Affine> taken_apart(Tracer& tracer, const Place& place) {
  const ir::Node& node = tracer.graph[place.node];
  const auto part = [&](int which) { return affine_of(tracer, tracer.operand(place, which)); };
  const Op op = tracer.op_of(place);
  switch (op) {
    case Op::Iota: return Affine{project(node.type.shape, node.dimensions(), place.index)};
    case Op::Constant: return Affine{ramp_of(node.literal(), place.index)};
    case Op::Slice:
    case Op::Reverse: {
      const Affine whole = part(0);
      return whole.terms.empty() ? std::optional(whole) : std::nullopt;
    }
    case Op::Convert: {
      const DType from = tracer.dtype_of(tracer.operand(place, 0));
      return ir::is_integer(from) && holds(node.type.dtype, from) ? std::optional(part(0)) : std::nullopt;
    }
    default: break;
  }
  // Narrow or unsigned sums wrap around at the lengths of real requests.
  if (!holds(node.type.dtype, DType::S32)) return std::nullopt;
  if (op == Op::Negate) return Affine{}.plus(part(0), -1);
  if (op == Op::Add || op == Op::Subtract) return part(0).plus(part(1), op == Op::Add ? 1 : -1);
  if (op != Op::Multiply) return std::nullopt;
  const std::array parts{part(0), part(1)};
  for (const int side : {0, 1}) {
    const Affine& factor = parts[side];
    if (factor.terms.empty() && factor.fixed.is_constant()) return Affine{}.plus(parts[1 - side], factor.fixed.base());
  }
  return std::nullopt;
}

Affine affine_of(Tracer& tracer, const Place& start) {
  const Place place = tracer.behind_views(start);
  const auto parts = taken_apart(tracer, place);
  return parts && fits(*parts, tracer.dtype_of(place)) ? *parts : Affine{.terms = {{place, 1}}};
}

// No key lies below 0, so a window may as well start at x as at max(x, 0).
Affine without_floor(Tracer& tracer, const Affine& begin) {
  if (begin.terms.size() != 1 || begin.terms.begin()->second != 1) return begin;
  const Place& term = begin.terms.begin()->first;
  if (tracer.op_of(term) != Op::Maximum) return begin;
  for (const int side : {0, 1}) {
    const auto floor = tracer.as_number(tracer.operand(term, side));
    if (floor && *floor + static_cast<double>(begin.fixed.most()) <= 0) {
      return Affine{begin.fixed}.plus(affine_of(tracer, tracer.operand(term, 1 - side)), 1);
    }
  }
  return begin;
}

// Keeps the larger of two bounds, or with a `sign` of -1 the smaller, if it is the same one for every line.
bool tighten(std::optional<Affine>& bound, const Affine& other, int64_t sign) {
  if (!bound) bound = other;
  const Affine gain = Affine{}.plus(other, sign).plus(*bound, -sign);
  if (!gain.terms.empty()) return false;
  if (gain.fixed.least() >= 0) bound = other;
  return gain.fixed.least() >= 0 || gain.fixed.most() <= 0;
}

bool require_non_negative(Tracer& tracer, Mask& mask, const Affine& value) {
  if (std::ranges::any_of(value.terms, [](const auto& term) { return term.first.varies_with(kKey); })) return false;
  const Affine key{Index::variable(kKey, mask.keys)};
  const auto is_bound = [](const Affine& bound) { return !Place{.index = bound.fixed}.varies_with(kKey); };
  if (const Affine end = value.plus(key, 1).plus({1}, 1); is_bound(end)) {
    return (end.terms.empty() && end.fixed.least() >= mask.keys) || tighten(mask.end, end, -1);
  }
  if (const Affine begin = key.plus(value, -1); is_bound(begin)) {
    return (begin.terms.empty() && begin.fixed.most() <= 0) || tighten(mask.begin, without_floor(tracer, begin), 1);
  }
  return false;
}

}  // namespace

Affine Affine::plus(const Affine& other, int64_t times) const {
  Affine sum{fixed + other.fixed * times, terms};
  for (const auto& [place, factor] : other.terms) sum.terms[place] += factor * times;
  std::erase_if(sum.terms, [](const auto& term) { return term.second == 0; });
  return sum;
}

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
  if (op == Op::Select) {
    for (const int side : {1, 2}) {
      if (tracer.as_number(operand(3 - side)) != (if_true ? 0 : 1)) continue;
      return require(tracer, operand(0), side == 1) && require(tracer, operand(side), if_true);
    }
  }
  if (op < Op::Less || op > Op::GreaterEqual || !ir::is_integer(tracer.dtype_of(operand(0)))) return false;
  const int smaller = (op == Op::Less || op == Op::LessEqual) == if_true ? 0 : 1;
  const bool is_strict = (op == Op::Less || op == Op::Greater) == if_true;
  const Affine gap = affine_of(tracer, operand(1 - smaller)).plus(affine_of(tracer, operand(smaller)), -1);
  return require_non_negative(tracer, *this, gap.plus({is_strict ? 1 : 0}, -1));
}

}  // namespace fusemm::passes
