#include "backends/native/codegen/scalars.h"

#include <bit>
#include <cmath>
#include <map>

#include "ir/dtype.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

using ir::Op;

// In the patterns, $0 to $2 are the operands and $T is their format.
using Patterns = std::map<Op, std::string_view>;

std::string_view common_pattern(Op op) {
  static const Patterns patterns{
      {Op::Sign, "sign($0)"},
      {Op::Maximum, "maximum($0, $1)"},
      {Op::Minimum, "minimum($0, $1)"},
      {Op::Clamp, "minimum(maximum($1, $0), $2)"},
      {Op::Select, "$0 ? $1 : $2"},
      {Op::Equal, "$0 == $1"},
      {Op::NotEqual, "$0 != $1"},
      {Op::Less, "$0 < $1"},
      {Op::LessEqual, "$0 <= $1"},
      {Op::Greater, "$0 > $1"},
      {Op::GreaterEqual, "$0 >= $1"},
      {Op::And, "$0 & $1"},
      {Op::Or, "$0 | $1"},
      {Op::Xor, "$0 ^ $1"},
  };
  const auto found = patterns.find(op);
  return found == patterns.end() ? "" : found->second;
}

std::string_view pattern_for(Op op, DType operand, Accuracy accuracy) {
  static const Patterns floats{
      {Op::Abs, "fabs($0)"},          {Op::Negate, "-$0"},
      {Op::Floor, "floor($0)"},       {Op::Ceil, "ceil($0)"},
      {Op::RoundEven, "rint($0)"},    {Op::RoundAway, "round($0)"},
      {Op::IsFinite, "isfinite($0)"}, {Op::Exp, "exp($0)"},
      {Op::Expm1, "expm1($0)"},       {Op::Log, "log($0)"},
      {Op::Log1p, "log1p($0)"},       {Op::Logistic, "1 / (1 + exp(-$0))"},
      {Op::Tanh, "tanh($0)"},         {Op::Erf, "erf($0)"},
      {Op::Erfc, "erfc($0)"},         {Op::Sqrt, "sqrt($0)"},
      {Op::Rsqrt, "rsqrt($0)"},       {Op::Cbrt, "cbrt($0)"},
      {Op::Sin, "sin($0)"},           {Op::Cos, "cos($0)"},
      {Op::Tan, "tan($0)"},           {Op::Add, "$0 + $1"},
      {Op::Subtract, "$0 - $1"},      {Op::Multiply, "$0 * $1"},
      {Op::Divide, "$0 / $1"},        {Op::Remainder, "fmod($0, $1)"},
      {Op::Power, "pow($0, $1)"},     {Op::Atan2, "atan2($0, $1)"},
  };
  static const Patterns coarse_floats{
      {Op::Exp, "coarse_exp($0)"},
      {Op::Logistic, "coarse_logistic($0)"},
      {Op::Tanh, "coarse_tanh($0)"},
  };
  static const Patterns unfused_floats{
      {Op::Add, "rounded_sum($0, $1)"},
      {Op::Subtract, "rounded_sum($0, -($1))"},
      {Op::Multiply, "rounded_product($0, $1)"},
  };
  static const Patterns integers{
      {Op::Abs, "$0 < 0 ? 0 - as_unsigned($0) : as_unsigned($0)"},
      {Op::Negate, "0 - as_unsigned($0)"},
      {Op::Not, "~$0"},
      {Op::Add, "as_unsigned($0) + as_unsigned($1)"},
      {Op::Subtract, "as_unsigned($0) - as_unsigned($1)"},
      {Op::Multiply, "as_unsigned($0) * as_unsigned($1)"},
      {Op::Divide, "quotient($0, $1)"},
      {Op::Remainder, "modulo($0, $1)"},
      {Op::Power, "integer_power($0, $1)"},
      {Op::ShiftLeft, "shift_left<$T>($0, $1)"},
      {Op::ShiftRightLogical, "shift_right_logical<$T>($0, $1)"},
      {Op::ShiftRightArithmetic, "shift_right_arithmetic<$T>($0, $1)"},
  };
  static const Patterns predicates{{Op::Not, "!$0"}, {Op::Add, "$0 | $1"}, {Op::Multiply, "$0 & $1"}};

  if (const std::string_view pattern = common_pattern(op); !pattern.empty()) return pattern;
  const bool is_unfused = accuracy == Accuracy::Unfused || (accuracy == Accuracy::Exact && op == Op::Multiply);
  if (is_unfused && ir::is_float(operand)) return unfused_floats.at(op);
  if (register_type(operand) == "float") {
    if (op == Op::Divide && accuracy != Accuracy::Exact) return "quick_divide($0, $1)";
    if (accuracy == Accuracy::Coarse && coarse_floats.contains(op)) return coarse_floats.at(op);
  }
  const Patterns& whole_numbers = operand == DType::Pred ? predicates : integers;
  const Patterns& patterns = ir::is_float(operand) ? floats : whole_numbers;
  if (!patterns.contains(op)) fail("{} is not defined on {}", ir::name_of(op), name_of(operand));
  return patterns.at(op);
}

std::string fill_in(std::string_view pattern, DType operand, std::span<const std::string> operands) {
  std::string text;
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] != '$') {
      text += pattern[i];
    } else if (pattern[++i] == 'T') {
      text += format_name(operand);
    } else {
      text += operands[pattern[i] - '0'];
    }
  }
  return text;
}

/// Whether the result is always one of the operands' values, give or take its sign.
bool only_chooses(Op op, DType operand) {
  if (op == Op::Abs || op == Op::Negate) return ir::is_float(operand) && ir::info(operand).has_sign;
  return op == Op::Maximum || op == Op::Minimum || op == Op::Clamp || op == Op::Select;
}

std::string fitted(const std::string& value, DType dtype) {
  if (register_dtype(dtype) == dtype) return value;
  return format("fit<{}>({})", format_name(dtype), value);
}

}  // namespace

std::string_view format_name(DType dtype) { return ir::info(dtype).device; }

DType register_dtype(DType dtype) {
  if (dtype == DType::Pred) return dtype;
  if (ir::is_float(dtype)) return ir::promote(dtype, DType::F32);
  return ir::holds(DType::S32, dtype) ? DType::S32 : DType::S64;
}

std::string_view register_type(DType dtype) {
  switch (register_dtype(dtype)) {
    case DType::Pred: return "bool";
    case DType::S32: return "int";
    case DType::S64: return "int64";
    case DType::F32: return "float";
    default: return "double";
  }
}

std::string literal(host::Scalar value, DType dtype) {
  if (!ir::is_float(dtype)) {
    const int64_t integer = std::get<int64_t>(host::convert(value, dtype));
    return integer == INT64_MIN ? "int64(1ULL << 63)" : format("{}({})", register_type(dtype), integer);
  }
  const double real = host::to_double(value);
  if (std::isfinite(real))
    return dtype == DType::F64 ? format("{:#}", real) : format("{:#}F", static_cast<float>(real));
  return format("{}(__uint_as_float({:#x}))", register_type(dtype),
                std::bit_cast<std::uint32_t>(static_cast<float>(real)));
}

std::string coerce(const std::string& value, DType from, DType to) {
  const std::string_view type = register_type(to);
  if (type == register_type(from)) return value;
  if (to == DType::Pred) return format("({} != 0)", value);
  if (ir::is_float(from) && ir::is_integer(to)) {
    std::string whole = format("truncate<{}>({})", type, value);
    if (register_dtype(to) == to) return whole;
    return format("least<{0}>(greatest<{0}>({1}, {2}), {3})", type, whole, std::llround(ir::lowest(to)),
                  std::llround(ir::largest(to)));
  }
  const bool rounds_twice = ir::is_float(to) && bits_of(to) < 32 && bits_of(from) >= 32;
  return rounds_twice ? format("narrow({})", value) : format("{}({})", type, value);
}

std::string pointwise(Op op, DType result, DType operand, std::span<const std::string> operands, Accuracy accuracy) {
  if (op == Op::Convert) {
    const bool exact = result == operand || operand == DType::Pred;
    const std::string value = coerce(operands[0], operand, result);
    return exact ? value : fitted(value, result);
  }
  if (op == Op::Bitcast) return format("bitcast<{}, {}>({})", format_name(result), format_name(operand), operands[0]);
  const std::string value = fill_in(pattern_for(op, operand, accuracy), operand, operands);
  if (result == operand && only_chooses(op, operand)) return value;
  return fitted(ir::is_float(result) ? coerce(value, operand, result) : value, result);
}

}  // namespace fusemm::native
