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
  (place.varies_with(kKey) ? sum.scores : sum.shifts)[place] += gain;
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

Terms plus(Terms terms, const Terms& more, double times) {
  for (const auto& [place, factor] : more) terms[place] += factor * times;
  std::erase_if(terms, [](const auto& term) { return term.second == 0; });
  return terms;
}

// Of what is the same for every key.
std::optional<Terms> terms_of(Tracer& tracer, const Place& place, double gain) {
  Exponentials sum;
  const bool is_plain =
      add_to_exponent(tracer, sum, place, gain) && sum.mask.margins.empty() && sum.mask.of_lines.empty();
  return is_plain && sum.scores.empty() ? std::optional(sum.shifts) : std::nullopt;
}

// Of exp(x), or of 1.
std::optional<Terms> exponent_of(Tracer& tracer, const Place& place) {
  const Factors all = tracer.as_factors(place);
  if (all.number != 1 || all.others.size() > 1) return std::nullopt;
  if (all.others.empty()) return Terms{};
  const auto& [power, divides] = all.others[0];
  if (tracer.op_of(power) != Op::Exp || !ir::is_wide_float(tracer.dtype_of(power))) return std::nullopt;
  return terms_of(tracer, tracer.operand(power, 0), divides ? -1 : 1);
}

// The sum of exp(scores + shifts) over the keys, and of exp(extra) if there is that.
struct Sum {
  Terms shifts;
  std::optional<Terms> extra;
};

std::optional<Sum> reduction_at(Tracer& tracer, const Place& place, const Exponentials& of) {
  const ir::Node& node = tracer.graph[place.node];
  const int64_t keys = of.mask.keys, extras = reduced_count(tracer.graph, node) - keys;
  ir::ReduceAttributes reduce = node.get<ir::ReduceAttributes>();
  if (extras < 0 || extras > 1 || reduce.combiner != Op::Add || tracer.as_number({node.operands[1]}) != 0)
    return std::nullopt;
  std::ranges::sort(reduce.dimensions);
  const Shape& shape = tracer.graph[node.operands[0]].type.shape;
  const Index line = embed(shape, ir::other_dimensions(std::ssize(shape), reduce.dimensions), place.index);
  const auto column = [&](const Index& i) {
    return Place{node.operands[0], line + embed(shape, reduce.dimensions, i)};
  };

  for (int64_t first = 0; first <= extras; ++first) {
    const auto terms = weights_at(tracer, column(Index::variable(kKey, keys) + first), keys);
    if (!terms || terms->factors != Factors{}) continue;
    const auto& [mask, scores, shifts] = terms->exponentials;
    if (scores != of.scores || !of.mask.agrees_with(mask)) continue;
    if (extras == 0) return Sum{shifts};
    if (const auto extra = exponent_of(tracer, column(first == 0 ? keys : 0))) return Sum{shifts, extra};
  }
  return std::nullopt;
}

std::optional<Sum> sum_at(Tracer& tracer, const Place& start, const Exponentials& of) {
  const Place place = tracer.behind_roundings(start);
  const Op op = ir::is_wide_float(tracer.dtype_of(place)) ? tracer.op_of(place) : Op::Parameter;
  if (op == Op::Reduce) return reduction_at(tracer, place, of);
  if (op == Op::Abs) return sum_at(tracer, tracer.operand(place, 0), of);
  for (int side = 0; side < (op == Op::Add ? 2 : 0); ++side) {
    std::optional<Sum> sum = sum_at(tracer, tracer.operand(place, side), of);
    if (!sum || sum->extra) continue;
    sum->extra = exponent_of(tracer, tracer.operand(place, 1 - side));
    if (sum->extra) return sum;
  }
  return std::nullopt;
}

// Finds -log(sum) among the terms, and takes it out.
std::optional<Sum> take_logarithm(Tracer& tracer, Terms& terms, const Exponentials& of) {
  for (auto term = terms.begin(); term != terms.end(); ++term) {
    const auto& [place, factor] = *term;
    if (factor != -1 || tracer.op_of(place) != Op::Log) continue;
    if (auto sum = sum_at(tracer, tracer.operand(place, 0), of)) {
      terms.erase(term);
      return sum;
    }
  }
  return std::nullopt;
}

bool take_sum(Tracer& tracer, Weights& weights) {
  const auto divide_by = [&](const std::optional<Sum>& sum, const Terms& shifts) {
    if (!sum || sum->shifts != shifts) return false;
    if (sum->extra) weights.sink = plus(*sum->extra, shifts, -1);
    return true;
  };
  Terms shifts = weights.exponentials.shifts;
  std::vector<Factor>& factors = weights.factors.others;
  const auto divisor = std::ranges::find_if(factors, [&](const Factor& factor) {
    return factor.divides && divide_by(sum_at(tracer, factor.place, weights.exponentials), shifts);
  });
  if (divisor == factors.end()) return divide_by(take_logarithm(tracer, shifts, weights.exponentials), shifts);
  factors.erase(divisor);
  return true;
}

// Of 1 / (1 + exp(x)), which is logistic(-x).
std::optional<Terms> log_odds_of(Tracer& tracer, const Factor& factor) {
  const auto operand = [&](int which) { return tracer.operand(factor.place, which); };
  const Op op = ir::is_wide_float(tracer.dtype_of(factor.place)) ? tracer.op_of(factor.place) : Op::Parameter;
  if (op == Op::Logistic && !factor.divides) return terms_of(tracer, operand(0), -1);
  if (op != Op::Add || !factor.divides) return std::nullopt;
  const int side = tracer.as_number(operand(0)) == 1 ? 1 : 0;
  return tracer.as_number(operand(1 - side)) == 1 ? exponent_of(tracer, operand(side)) : std::nullopt;
}

// Finds logistic(log_sum_exp - sink) among the factors.
bool take_sink(Tracer& tracer, Weights& weights) {
  std::vector<Factor>& factors = weights.factors.others;
  for (auto factor = factors.begin(); factor != factors.end(); ++factor) {
    std::optional<Terms> odds = log_odds_of(tracer, *factor);
    const auto sum = odds ? take_logarithm(tracer, *odds, weights.exponentials) : std::nullopt;
    if (!sum || sum->extra) continue;
    weights.sink = plus(*odds, sum->shifts, -1);
    factors.erase(factor);
    return true;
  }
  return false;
}

}  // namespace

std::optional<Weights> weights_at(Tracer& tracer, const Place& place, int64_t keys) {
  Weights weights{.exponentials = {.mask = {keys}}};
  if (!multiply(tracer, weights, place) || weights.exponentials.scores.empty()) return std::nullopt;
  return weights;
}

bool take_normalizer(Tracer& tracer, Weights& weights) {
  const bool has_new_sum = !weights.is_normalized && take_sum(tracer, weights);
  weights.is_normalized |= has_new_sum;
  return (weights.is_normalized && !weights.sink && take_sink(tracer, weights)) || has_new_sum;
}

}  // namespace fusemm::passes
