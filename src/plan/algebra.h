#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "plan/expression.h"

// Reads an expression for what it computes, however that was spelled. Only `expand` looks through a rounding.
namespace fusemm::plan {

/// The value under any conversions that lose nothing.
ValueId without_widening(const Expression& expression, ValueId id);

/// What a store converts to its type: its value, or the operand of a conversion that the store would make anyway.
ValueId stored_value(const Expression& expression, const Store& store);

std::optional<double> constant_of(const Expression& expression, ValueId id);

/// A divisor of `most` that divides an integer value everywhere.
int64_t known_factor(const Expression& expression, ValueId id, int64_t most);

inline bool is_op(const Value& value, ir::Op op) { return value.kind == Value::Kind::Pointwise && value.op == op; }

/// `operand`, held between two constants.
struct Bounded {
  ValueId operand = 0;
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
};

/// One clamp, or one maximum or minimum with a constant.
std::optional<Bounded> bounded_of(const Expression& expression, ValueId id);

/// Whether it is an absolute value, or is held above a constant that is not negative.
bool is_non_negative(const Expression& expression, ValueId id);

/// The reduction that a store writes, if that is a maximum of values that cannot be negative. This looks
/// through the maximum with the reduction's initial value.
std::optional<ValueId> stored_maximum(const Expression& expression, const Store& store);

struct Monomial {
  double coefficient = 1;
  std::vector<ValueId> factors;  ///< Sorted, with repeats.
};

/// A sum. Like terms are not merged, because x - x is not 0 for every float.
using Polynomial = std::vector<Monomial>;

/// Multiplies out the additions, subtractions, multiplications and divisions by constants that are done in
/// `arithmetic`. Every other value is a factor; so are `variable`, and any value that would grow large.
/// A load that is rounded to a 16-bit float stands for the load itself.
Polynomial expand(const Expression& expression, ValueId id, DType arithmetic, std::optional<ValueId> variable = {});

}  // namespace fusemm::plan
