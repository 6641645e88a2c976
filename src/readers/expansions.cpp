#include "readers/expansions.h"

#include <cmath>
#include <limits>
#include <map>
#include <numbers>

#include "ir/dtype.h"
#include "support/text.h"

namespace fusemm::readers {
namespace {

Value widened(const Value& x) {
  if (!ir::is_float(x.dtype())) fail("the operand must be a float, not {}", to_string(x.type()));
  return convert(x, ir::promote(x.dtype(), DType::F32));
}

// A formula of several steps rounds to a narrow type only once.
template <Expansion Formula>
Value rounded_once(const Value& x) {
  return convert(Formula(widened(x)), x.dtype());
}

Value bits_of_float(const Value& wide) { return bitcast(wide, wide.dtype() == DType::F64 ? DType::S64 : DType::S32); }

// Past this, 1 is lost beside x * x even in f64, and x * x does not yet overflow in f32.
constexpr double kLarge = 1e9;

Value arc_sine(const Value& x) { return atan2(x, sqrt((1 - x) * (1 + x))); }
Value arc_cosine(const Value& x) { return atan2(sqrt((1 - x) * (1 + x)), x); }
Value arc_tangent(const Value& x) { return atan2(x, 1); }

// exp(x) overflows before its half does, so that is taken as a product of two roots.
Value half_exponential(const Value& x) {
  const Value root = exp(x * 0.5);
  return root * 0.5 * root;
}

Value hyperbolic_cosine(const Value& x) { return half_exponential(x) + half_exponential(-x); }

Value hyperbolic_sine(const Value& x) {
  return select(abs(x) < 1, (expm1(x) - expm1(-x)) * 0.5, half_exponential(x) - half_exponential(-x));
}

Value area_tangent(const Value& x) { return (log1p(x) - log1p(-x)) * 0.5; }

Value area_sine(const Value& x) {
  const Value size = abs(x);
  const Value squared = x * x;
  return sign(x) *
         select(size < kLarge, log1p(size + squared / (1 + sqrt(1 + squared))), log(size) + std::numbers::ln2);
}

Value area_cosine(const Value& x) {
  return select(x < kLarge, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)), log(x) + std::numbers::ln2);
}

Value population_count(const Value& x) {
  Value count = x & 1;
  for (int bit = 1; bit < bits_of(x.dtype()); ++bit) count = count + (shift_right_logical(x, bit) & 1);
  return count;
}

Value count_leading_zeros(const Value& x) {
  Value smeared = x;
  for (int shift = 1; shift < bits_of(x.dtype()); shift *= 2) smeared = smeared | shift_right_logical(smeared, shift);
  return population_count(~smeared);
}

// To nearest, ties to even.
Value drop_mantissa_bits(const Value& wide, int dropped) {
  const Value bits = bits_of_float(wide);
  const Value bias = (shift_right_logical(bits, dropped) & 1) + (std::ldexp(1.0, dropped - 1) - 1);
  const Value rounded = shift_left(shift_right_logical(bits + bias, dropped), dropped);
  return select(equal(wide, wide), bitcast(rounded, wide.dtype()), wide);
}

}  // namespace

Expansion expansion_of(std::string_view opcode) {
  static const std::map<std::string_view, Expansion> kExpansions = {
      {"asin", rounded_once<arc_sine>},
      {"acos", rounded_once<arc_cosine>},
      {"atan", rounded_once<arc_tangent>},
      {"sinh", rounded_once<hyperbolic_sine>},
      {"cosh", rounded_once<hyperbolic_cosine>},
      {"asinh", rounded_once<area_sine>},
      {"acosh", rounded_once<area_cosine>},
      {"atanh", rounded_once<area_tangent>},
      {"popcnt", population_count},
      {"count-leading-zeros", count_leading_zeros},
      {"square", [](const Value& x) { return x * x; }},
      {"real", [](const Value& x) { return x; }},
      {"imag", [](const Value& x) { return full_like(x, 0); }},
  };
  const auto found = kExpansions.find(opcode);
  return found == kExpansions.end() ? nullptr : found->second;
}

Value reduce_precision(const Value& x, int64_t exponent_bits, int64_t mantissa_bits) {
  if (exponent_bits < 1 || mantissa_bits < 0) fail("e{}m{} is not a float format", exponent_bits, mantissa_bits);
  Value y = widened(x);
  const int64_t dropped = (y.dtype() == DType::F64 ? 52 : 23) - mantissa_bits;
  if (dropped > 0) y = drop_mantissa_bits(y, static_cast<int>(dropped));
  if (exponent_bits < ir::info(x.dtype()).exponent) {
    const int largest_exponent = (1 << (exponent_bits - 1)) - 1;
    const Value size = abs(y);
    y = select(size >= std::ldexp(2.0, largest_exponent), y * std::numeric_limits<double>::infinity(), y);
    y = select(size < std::ldexp(2.0, -largest_exponent), y * 0, y);
  }
  return convert(y, x.dtype());
}

Value total_order_key(const Value& x) {
  const Value bits = bits_of_float(widened(x));
  return bits ^ shift_right_logical(shift_right_arithmetic(bits, bits_of(bits.dtype()) - 1), 1);
}

}  // namespace fusemm::readers
