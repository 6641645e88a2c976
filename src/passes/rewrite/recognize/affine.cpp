#include "passes/rewrite/recognize/affine.h"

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
    if (factor.is_constant()) return Affine{}.plus(parts[1 - side], factor.fixed.base());
  }
  return std::nullopt;
}

}  // namespace

Affine Affine::plus(const Affine& other, int64_t times) const {
  Affine sum{fixed + other.fixed * times, terms};
  for (const auto& [place, factor] : other.terms) sum.terms[place] += factor * times;
  std::erase_if(sum.terms, [](const auto& term) { return term.second == 0; });
  return sum;
}

bool Affine::varies_with_key() const {
  return Place{.index = fixed}.varies_with(kKey) ||
         std::ranges::any_of(terms, [](const auto& term) { return term.first.varies_with(kKey); });
}

bool Affine::is_at_least(const Affine& other) const {
  const Affine lead = plus(other, -1);
  return lead.terms.empty() && lead.fixed.is_known() && lead.fixed.least() >= 0;
}

Affine affine_of(Tracer& tracer, const Place& start) {
  const Place place = tracer.behind_views(start);
  const auto parts = taken_apart(tracer, place);
  return parts && fits(*parts, tracer.dtype_of(place)) ? *parts : Affine{.terms = {{place, 1}}};
}

std::optional<Affine> margin_of(Tracer& tracer, const Place& predicate, bool wanted) {
  const auto value = tracer.as_switch(predicate);
  if (!value || !value->condition || value->yes == value->no) return std::nullopt;
  const bool is_true = (host::to_double(value->yes) != 0) == wanted;
  const auto operand = [&](int which) { return tracer.operand(*value->condition, which); };
  const Op op = tracer.op_of(*value->condition);
  if (op < Op::Less || op > Op::GreaterEqual || !ir::is_integer(tracer.dtype_of(operand(0)))) return std::nullopt;
  const int smaller = (op == Op::Less || op == Op::LessEqual) == is_true ? 0 : 1;
  const bool is_strict = (op == Op::Less || op == Op::Greater) == is_true;
  return affine_of(tracer, operand(1 - smaller)).plus(affine_of(tracer, operand(smaller)), -1).plus(is_strict ? -1 : 0);
}

}  // namespace fusemm::passes
