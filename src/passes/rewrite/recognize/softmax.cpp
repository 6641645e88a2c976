#include "passes/rewrite/recognize/softmax.h"

#include <algorithm>
#include <cmath>

#include "ir/layout.h"
#include "passes/analysis/traits.h"

namespace fusemm::passes {
namespace {

using ir::Op;

// Beside a score this low, any other is lost in the rounding and none is lower. A milder one, such as -1e4 or -1e9, is
// only a penalty: the scores of the visible keys may fall below it.
constexpr double kHidden = -1e29;

bool add_predicate(Tracer& tracer, Mask& mask, const Place& predicate, bool wanted) {
  ++mask.predicates;
  return mask.require(tracer, predicate, wanted);
}

// Of select(condition, x, number) or select(condition, number, x): the side of x, if `hides` the number.
template <class Hides>
std::optional<int> visible_side(Tracer& tracer, const Place& place, Hides hides) {
  if (tracer.op_of(place) != Op::Select) return std::nullopt;
  for (const int side : {1, 2}) {
    const auto other = tracer.as_number(tracer.operand(place, 3 - side));
    if (other && hides(*other)) return side;
  }
  return std::nullopt;
}

// Of a switch between `neutral` and a number that `hides`: requires the first.
template <class Hides>
bool require_neutral(Tracer& tracer, Mask& mask, const Switch& value, double neutral, Hides hides) {
  const bool wanted = host::to_double(value.yes) == neutral;
  return value.condition && host::to_double(wanted ? value.yes : value.no) == neutral &&
         hides(host::to_double(wanted ? value.no : value.yes)) && add_predicate(tracer, mask, *value.condition, wanted);
}

// Adds `gain` times the element to the exponent.
bool add_to_exponent(Tracer& tracer, Exponentials& sum, const Place& start, double gain) {
  const auto hides = [&](double number) {
    if (!(number * gain <= kHidden)) return false;
    sum.mask.is_finite |= std::isfinite(number);
    return true;
  };
  const auto bias = tracer.as_switch(start);
  if (bias && bias->condition) return require_neutral(tracer, sum.mask, *bias, 0, hides);
  if (bias && hides(host::to_double(bias->yes))) return false;

  const Place place = tracer.behind_roundings(start);
  const auto add = [&](int which, double factor) {
    return add_to_exponent(tracer, sum, tracer.operand(place, which), gain * factor);
  };
  if (ir::is_wide_float(tracer.dtype_of(place))) {
    const Op op = tracer.op_of(place);
    if (op == Op::Add || op == Op::Subtract) return add(0, 1) && add(1, op == Op::Add ? 1 : -1);
    if (op == Op::Negate) return add(0, -1);
    if (op == Op::Multiply || op == Op::Divide) {
      if (const auto right = tracer.as_number(tracer.operand(place, 1)))
        return add(0, op == Op::Divide ? 1 / *right : *right);
      if (const auto left = tracer.as_number(tracer.operand(place, 0)); left && op == Op::Multiply)
        return add(1, *left);
    }
    if (const auto side = visible_side(tracer, place, hides)) {
      return add_predicate(tracer, sum.mask, tracer.operand(place, 0), *side == 1) && add(*side, 1);
    }
  }
  if (!place.varies_with(kKey)) {
    sum.shifts[place] += gain;
    return true;
  }
  if (sum.scores) return false;
  sum.scores = place;
  sum.gain = gain;
  return true;
}

bool multiply(Tracer& tracer, Weights& weights, const Place& start) {
  const auto is_zero = [](double number) { return number == 0; };
  const Factors all = tracer.as_factors(start);
  Exponentials& exponentials = weights.exponentials;
  weights.factors.number *= all.number;
  return std::ranges::all_of(all.others, [&](const Factor& factor) {
    const Place& place = factor.place;
    if (!place.varies_with(kKey)) {
      weights.factors.others.push_back(factor);
      return true;
    }
    if (factor.divides || !ir::is_wide_float(tracer.dtype_of(place))) return false;
    if (const auto value = tracer.as_switch(place))
      return require_neutral(tracer, exponentials.mask, *value, 1, is_zero);
    if (const auto side = visible_side(tracer, place, is_zero)) {
      return add_predicate(tracer, exponentials.mask, tracer.operand(place, 0), *side == 1) &&
             multiply(tracer, weights, tracer.operand(place, *side));
    }
    return tracer.op_of(place) == Op::Exp && add_to_exponent(tracer, exponentials, tracer.operand(place, 0), 1);
  });
}

bool is_sum_of(Tracer& tracer, const Place& place, const Exponentials& exponentials) {
  const ir::Node& node = tracer.graph[place.node];
  const int64_t keys = exponentials.mask.keys;
  if (node.op != Op::Reduce || !ir::is_wide_float(node.type.dtype) || reduced_count(tracer.graph, node) != keys)
    return false;
  auto [reduced, combiner] = node.get<ir::ReduceAttributes>();
  if (combiner != Op::Add || tracer.as_number({node.operands[1]}) != 0) return false;
  std::ranges::sort(reduced);
  const Shape& shape = tracer.graph[node.operands[0]].type.shape;
  const Index index = embed(shape, ir::other_dimensions(std::ssize(shape), reduced), place.index) +
                      embed(shape, reduced, Index::variable(kKey, keys));
  const auto terms = weights_at(tracer, {node.operands[0], index}, keys);
  return terms && terms->factors.number == 1 && terms->factors.others.empty() && terms->exponentials == exponentials;
}

}  // namespace

std::optional<Weights> weights_at(Tracer& tracer, const Place& place, int64_t keys) {
  Weights weights{.exponentials = {.mask = {keys}}};
  if (!multiply(tracer, weights, place) || !weights.exponentials.scores) return std::nullopt;
  return weights;
}

bool take_normalizer(Tracer& tracer, Weights& weights) {
  std::vector<Factor>& factors = weights.factors.others;
  const auto divisor = std::ranges::find_if(factors, [&](const Factor& factor) {
    return factor.divides && is_sum_of(tracer, factor.place, weights.exponentials);
  });
  if (divisor != factors.end()) {
    factors.erase(divisor);
    return true;
  }
  return std::ranges::any_of(weights.exponentials.shifts, [&](const auto& shift) {
    const auto& [place, factor] = shift;
    if (factor != -1 || tracer.op_of(place) != Op::Log || !ir::is_wide_float(tracer.dtype_of(place))) return false;
    Place sum = tracer.behind_roundings(tracer.operand(place, 0));
    if (tracer.op_of(sum) == Op::Abs) sum = tracer.behind_roundings(tracer.operand(sum, 0));
    Exponentials rest = weights.exponentials;
    rest.shifts.erase(place);
    return is_sum_of(tracer, sum, rest);
  });
}

}  // namespace fusemm::passes
