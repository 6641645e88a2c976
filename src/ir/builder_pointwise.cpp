// The builder's pointwise operations.

#include <cmath>

#include "ir/layout.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm {
namespace {

using ir::Op;

Shape common_shape(Op op, const std::vector<Value>& operands) {
  Shape common;
  for (const Value& operand : operands) {
    if (operand.rank() > std::ssize(common)) common.insert(common.begin(), operand.rank() - common.size(), 1);
    auto size = common.end() - operand.rank();
    for (const int64_t own : operand.shape()) {
      if (*size == 1) *size = own;
      if (own != 1 && own != *size) {
        std::vector<std::string> types;
        for (const Value& each : operands) types.push_back(to_string(each.type()));
        fail("{}({}): the shapes do not broadcast together", name_of(op), join(types));
      }
      ++size;
    }
  }
  return common;
}

Value emit_broadcasting(Op op, std::vector<Value> operands) {
  const Shape shape = common_shape(op, operands);
  for (Value& operand : operands) operand = broadcast_to(operand, shape);
  return ir::emit(op, operands);
}

const Value& first_value(Op op, const ValueOrNumber& x, const ValueOrNumber& y) {
  if (const auto* value = std::get_if<Value>(&x.content)) return *value;
  if (const auto* value = std::get_if<Value>(&y.content)) return *value;
  fail("{}: two plain numbers have no element type; make one of them with Graph::scalar", name_of(op));
}

Value binary(Op op, const ValueOrNumber& x, const ValueOrNumber& y) {
  const Value& model = first_value(op, x, y);
  return emit_broadcasting(op, {ir::value_like(model, x), ir::value_like(model, y)});
}

Value same_width_bitcast(const Value& x, DType dtype) {
  return x.dtype() == dtype ? x : ir::emit(Op::Bitcast, {x}, {}, {dtype, {}});
}

DType integer_of_width(int bits) { return ir::dtype_named(format("{}{}", bits < 32 ? "u" : "s", bits)).value(); }

Value to_bits(const Value& x) { return same_width_bitcast(x, integer_of_width(bits_of(x.dtype()))); }

// `bits` is an integer of at least the width of `dtype`.
Value from_bits(const Value& bits, DType dtype) {
  return same_width_bitcast(convert(bits, integer_of_width(bits_of(dtype))), dtype);
}

double mask_of(int bits) { return std::ldexp(1.0, bits) - 1; }

Value split_bits(const Value& x, DType dtype) {
  const int width = bits_of(dtype);
  const Value words = reshape(to_bits(x), ir::concatenated(x.shape(), {1}));
  std::vector<Value> fields;
  for (int shift = 0; shift < bits_of(x.dtype()); shift += width) {
    const Value field = shift == 0 ? words : shift_right_logical(words, shift);
    fields.push_back(shift + width == bits_of(x.dtype()) ? field : field & mask_of(width));
  }
  return from_bits(concatenate(fields, -1), dtype);
}

Value merge_bits(const Value& x, DType dtype) {
  const int width = bits_of(x.dtype());
  const int count = bits_of(dtype) / width;
  if (x.rank() == 0 || x.shape().back() != count) {
    fail("bitcast-convert({}): the last dimension must be {} to make {}", to_string(x.type()), count, name_of(dtype));
  }
  Value fields = convert(to_bits(x), integer_of_width(bits_of(dtype)));
  if (width == 32) fields = fields & mask_of(width);  // Widening s32 has copied its sign.
  const Shape shape(x.shape().begin(), x.shape().end() - 1);
  const auto field = [&](int i) {
    const Shape start = ir::concatenated(Shape(shape.size(), 0), {i});
    return reshape(slice(fields, start, ir::concatenated(shape, {i + 1})), shape);
  };
  Value words = field(0);
  for (int i = 1; i < count; ++i) words = words | shift_left(field(i), i * width);
  return from_bits(words, dtype);
}

}  // namespace

Value convert(const Value& x, DType dtype) {
  return x.dtype() == dtype ? x : ir::emit(Op::Convert, {x}, {}, {dtype, {}});
}

Value bitcast(const Value& x, DType dtype) {
  if (bits_of(dtype) == bits_of(x.dtype()) || dtype == DType::Pred || x.dtype() == DType::Pred) {
    return same_width_bitcast(x, dtype);
  }
  return bits_of(dtype) < bits_of(x.dtype()) ? split_bits(x, dtype) : merge_bits(x, dtype);
}

Value operator-(const Value& x) { return ir::emit(Op::Negate, {x}); }
Value operator~(const Value& x) { return ir::emit(Op::Not, {x}); }
Value abs(const Value& x) { return ir::emit(Op::Abs, {x}); }
Value sign(const Value& x) { return ir::emit(Op::Sign, {x}); }
Value floor(const Value& x) { return ir::emit(Op::Floor, {x}); }
Value ceil(const Value& x) { return ir::emit(Op::Ceil, {x}); }
Value round_even(const Value& x) { return ir::emit(Op::RoundEven, {x}); }
Value round_away(const Value& x) { return ir::emit(Op::RoundAway, {x}); }
Value is_finite(const Value& x) { return ir::emit(Op::IsFinite, {x}); }
Value exp(const Value& x) { return ir::emit(Op::Exp, {x}); }
Value expm1(const Value& x) { return ir::emit(Op::Expm1, {x}); }
Value log(const Value& x) { return ir::emit(Op::Log, {x}); }
Value log1p(const Value& x) { return ir::emit(Op::Log1p, {x}); }
Value logistic(const Value& x) { return ir::emit(Op::Logistic, {x}); }
Value tanh(const Value& x) { return ir::emit(Op::Tanh, {x}); }
Value erf(const Value& x) { return ir::emit(Op::Erf, {x}); }
Value erfc(const Value& x) { return ir::emit(Op::Erfc, {x}); }
Value sqrt(const Value& x) { return ir::emit(Op::Sqrt, {x}); }
Value rsqrt(const Value& x) { return ir::emit(Op::Rsqrt, {x}); }
Value cbrt(const Value& x) { return ir::emit(Op::Cbrt, {x}); }
Value sin(const Value& x) { return ir::emit(Op::Sin, {x}); }
Value cos(const Value& x) { return ir::emit(Op::Cos, {x}); }
Value tan(const Value& x) { return ir::emit(Op::Tan, {x}); }

Value operator+(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Add, x, y); }
Value operator-(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Subtract, x, y); }
Value operator*(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Multiply, x, y); }
Value operator/(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Divide, x, y); }
Value operator%(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Remainder, x, y); }
Value operator&(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::And, x, y); }
Value operator|(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Or, x, y); }
Value operator^(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Xor, x, y); }
Value operator<(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Less, x, y); }
Value operator<=(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::LessEqual, x, y); }
Value operator>(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Greater, x, y); }
Value operator>=(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::GreaterEqual, x, y); }
Value equal(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Equal, x, y); }
Value not_equal(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::NotEqual, x, y); }
Value maximum(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Maximum, x, y); }
Value minimum(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Minimum, x, y); }
Value power(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Power, x, y); }
Value atan2(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::Atan2, x, y); }
Value shift_left(const ValueOrNumber& x, const ValueOrNumber& y) { return binary(Op::ShiftLeft, x, y); }
Value shift_right_logical(const ValueOrNumber& x, const ValueOrNumber& y) {
  return binary(Op::ShiftRightLogical, x, y);
}
Value shift_right_arithmetic(const ValueOrNumber& x, const ValueOrNumber& y) {
  return binary(Op::ShiftRightArithmetic, x, y);
}

Value select(const Value& condition, const ValueOrNumber& yes, const ValueOrNumber& no) {
  const Value& model = first_value(Op::Select, yes, no);
  return emit_broadcasting(Op::Select, {condition, ir::value_like(model, yes), ir::value_like(model, no)});
}

Value clamp(const Value& x, const ValueOrNumber& low, const ValueOrNumber& high) {
  return emit_broadcasting(Op::Clamp, {ir::value_like(x, low), x, ir::value_like(x, high)});
}

Value full_like(const Value& x, double number) { return broadcast_to(ir::value_like(x, number), x.shape()); }

}  // namespace fusemm
