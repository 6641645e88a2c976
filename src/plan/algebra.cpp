#include "plan/algebra.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fusemm::plan {
namespace {

using ir::Op;

constexpr std::size_t kMostTerms = 8;
constexpr std::size_t kMostFactors = 6;

bool is_widening(DType from, DType to) { return from == to || (ir::is_wide_float(to) && ir::holds(to, from)); }

/// Whether an operation that only picks among its operands, or their magnitudes, has to round its result.
bool narrows(const Expression& expression, const Value& value) {
  return std::ranges::any_of(value.operands,
                             [&](ValueId id) { return !is_widening(expression.values[id].dtype, value.dtype); });
}

bool is_rounded_load(const Expression& expression, const Value& value) {
  if (!is_op(value, Op::Convert) || !ir::is_half(value.dtype)) return false;
  const Value& source = expression.values[without_widening(expression, value.operands[0])];
  return source.kind == Value::Kind::Load && ir::is_float(source.dtype);
}

Polynomial scaled(Polynomial polynomial, double factor) {
  for (Monomial& term : polynomial) term.coefficient *= factor;
  return polynomial;
}

Polynomial sum_of(Polynomial left, const Polynomial& right) {
  left.insert(left.end(), right.begin(), right.end());
  std::erase_if(left, [](const Monomial& term) { return term.factors.empty() && term.coefficient == 0; });
  return left;
}

Polynomial product_of(const Polynomial& left, const Polynomial& right) {
  Polynomial product;
  for (const Monomial& first : left) {
    for (const Monomial& second : right) {
      Monomial& term = product.emplace_back(Monomial{.coefficient = first.coefficient * second.coefficient});
      std::ranges::merge(first.factors, second.factors, std::back_inserter(term.factors));
    }
  }
  return product;
}

bool is_small(const Polynomial& polynomial) {
  const auto has_few_factors = [](const Monomial& term) { return term.factors.size() <= kMostFactors; };
  return !polynomial.empty() && polynomial.size() <= kMostTerms && std::ranges::all_of(polynomial, has_few_factors);
}

/// One value, given the polynomials of those before it. Empty if it is not arithmetic.
Polynomial expand_value(const Expression& expression, const Value& value, const std::vector<Polynomial>& known) {
  if (value.kind != Value::Kind::Pointwise) return {};
  const Polynomial& first = known[value.operands.front()];
  const Polynomial& last = known[value.operands.back()];
  const std::optional<double> constant = constant_of(expression, value.operands.back());
  switch (value.op) {
    case Op::Add: return sum_of(first, last);
    case Op::Subtract: return sum_of(first, scaled(last, -1));
    case Op::Negate: return scaled(first, -1);
    case Op::Multiply: return product_of(first, last);
    case Op::Divide: return constant ? scaled(first, 1 / *constant) : Polynomial{};
    case Op::Power: return constant == 3.0 ? product_of(first, product_of(first, first)) : Polynomial{};
    default: return {};
  }
}

}  // namespace

ValueId without_widening(const Expression& expression, ValueId id) {
  for (;;) {
    const Value& value = expression.values[id];
    if (!is_op(value, Op::Convert) || !is_widening(expression.values[value.operands[0]].dtype, value.dtype)) return id;
    id = value.operands[0];
  }
}

ValueId stored_value(const Expression& expression, const Store& store) {
  const Value& value = expression.values[store.value];
  const bool converts_alike = is_op(value, Op::Convert) && value.dtype == store.access.dtype;
  return without_widening(expression, converts_alike ? value.operands[0] : store.value);
}

std::optional<double> constant_of(const Expression& expression, ValueId id) {
  const Value& value = expression.values[without_widening(expression, id)];
  if (value.kind != Value::Kind::Constant) return std::nullopt;
  return host::to_double(value.constant);
}

int64_t known_factor(const Expression& expression, ValueId id, int64_t most) {
  const Value& value = expression.values[id];
  if (value.kind == Value::Kind::Constant) return std::gcd(std::get<int64_t>(value.constant) % most, most);
  if (!is_op(value, ir::Op::Add) && !is_op(value, ir::Op::Multiply)) return 1;
  const int64_t left = known_factor(expression, value.operands[0], most);
  const int64_t right = known_factor(expression, value.operands[1], most);
  return value.op == ir::Op::Add ? std::gcd(left, right) : left * std::gcd(right, most / left);
}

std::optional<Bounded> bounded_of(const Expression& expression, ValueId id) {
  const Value& value = expression.values[id];
  if (narrows(expression, value)) return std::nullopt;
  const auto operand = [&](int index) { return without_widening(expression, value.operands[index]); };
  const auto bound = [&](int index) {
    const std::optional<double> constant = constant_of(expression, value.operands[index]);
    return constant && !std::isnan(*constant) ? constant : std::nullopt;
  };
  if (is_op(value, Op::Clamp) && bound(0) && bound(2)) return Bounded{operand(1), *bound(0), *bound(2)};
  for (const int side : {0, 1}) {
    if (is_op(value, Op::Maximum) && bound(side)) return Bounded{.operand = operand(1 - side), .low = *bound(side)};
    if (is_op(value, Op::Minimum) && bound(side)) return Bounded{.operand = operand(1 - side), .high = *bound(side)};
  }
  return std::nullopt;
}

bool is_non_negative(const Expression& expression, ValueId id) {
  id = without_widening(expression, id);
  const std::optional<Bounded> bounded = bounded_of(expression, id);
  const Value& value = expression.values[id];
  return (is_op(value, Op::Abs) && !narrows(expression, value)) || (bounded && bounded->low >= 0 && bounded->high >= 0);
}

std::optional<ValueId> stored_maximum(const Expression& expression, const Store& store) {
  ValueId id = stored_value(expression, store);
  const std::optional<Bounded> start = bounded_of(expression, id);
  if (start && start->low <= 0 && start->high == Bounded().high) id = start->operand;
  const Value& value = expression.values[id];
  if (value.kind != Value::Kind::Reduce || value.op != Op::Maximum) return std::nullopt;
  return is_non_negative(expression, value.operands[0]) ? std::optional(id) : std::nullopt;
}

Polynomial expand(const Expression& expression, ValueId id, DType arithmetic, std::optional<ValueId> variable) {
  std::vector<Polynomial> known;
  for (ValueId next = 0; next <= id; ++next) {
    const Value& value = expression.values[next];
    Polynomial polynomial;
    if (next == variable) {
      // It stays a factor.
    } else if (const ValueId narrow = without_widening(expression, next); narrow != next) {
      polynomial = known[narrow];
    } else if (is_rounded_load(expression, value)) {
      polynomial = known[value.operands[0]];
    } else if (value.kind == Value::Kind::Constant) {
      polynomial = {{.coefficient = host::to_double(value.constant)}};
    } else if (value.dtype == arithmetic) {
      polynomial = expand_value(expression, value, known);
    }
    known.push_back(is_small(polynomial) ? polynomial : Polynomial{{.factors = {next}}});
  }
  return known[id];
}

}  // namespace fusemm::plan
