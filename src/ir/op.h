#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ir/dtype.h"

namespace fusemm::ir {

/// Operations mean what they mean in XLA.
enum class Op : std::uint8_t {
  // Sources.
  Parameter,
  Constant,
  Iota,
  // Pointwise, one operand. Bitcast keeps the width.
  Convert,
  Bitcast,
  Abs,
  Negate,
  Sign,
  Not,
  Floor,
  Ceil,
  RoundEven,
  RoundAway,
  IsFinite,
  Exp,
  Expm1,
  Log,
  Log1p,
  Logistic,
  Tanh,
  Erf,
  Erfc,
  Sqrt,
  Rsqrt,
  Cbrt,
  Sin,
  Cos,
  Tan,
  // Pointwise, two operands.
  Add,
  Subtract,
  Multiply,
  Divide,
  Remainder,
  Power,
  Atan2,
  Maximum,
  Minimum,
  And,
  Or,
  Xor,
  ShiftLeft,
  ShiftRightLogical,
  ShiftRightArithmetic,
  Equal,
  NotEqual,
  Less,
  LessEqual,
  Greater,
  GreaterEqual,
  // Pointwise, three operands: select(condition, yes, no) and clamp(low, value, high).
  Select,
  Clamp,
  // Data movement.
  Broadcast,
  Reshape,
  Transpose,
  Slice,
  Reverse,
  Pad,
  Concatenate,
  DynamicSlice,
  DynamicUpdateSlice,
  Gather,
  Scatter,
  // Contractions.
  Dot,
  Reduce,
  // For each row of a contiguous grouped matmul, its group.
  RowGroups,
  // Along the last dimension, where the largest elements are, as `top_k` orders them.
  TopK,
  // Tokens' choices of experts in the order of the experts: the tables of host/routing.h, end to end.
  Route,
  // The two results of decode attention. Where their operands and attributes agree, one step gives both.
  Attention,
  AttentionLogSumExp,
};

constexpr bool is_pointwise(Op op) { return op >= Op::Convert && op <= Op::Clamp; }
constexpr bool is_comparison(Op op) { return op >= Op::Equal && op <= Op::GreaterEqual; }
constexpr bool is_data_movement(Op op) { return op >= Op::Broadcast && op <= Op::Scatter; }
constexpr bool is_routing(Op op) { return op == Op::TopK || op == Op::Route; }
constexpr bool is_attention(Op op) { return op == Op::Attention || op == Op::AttentionLogSumExp; }

constexpr bool is_combiner(Op op) {
  return op == Op::Add || op == Op::Multiply || (op >= Op::Maximum && op <= Op::Xor);
}

/// The tables of a Route that follow its counts. Each has a number for every choice.
inline constexpr int kRouteTables = 3;

/// The number of operands of a pointwise operation.
constexpr int arity_of(Op op) { return 1 + static_cast<int>(op >= Op::Add) + static_cast<int>(op >= Op::Select); }

/// The operation's name in HLO; every comparison is "compare".
std::string_view name_of(Op op);
/// The inverse of name_of, but for "compare".
std::optional<Op> op_named(std::string_view name);

/// A comparison's direction in HLO, such as "LT", and its inverse.
std::string_view direction_of(Op comparison);
std::optional<Op> comparison_named(std::string_view direction);

/// What a reduction by `combiner` starts from when nothing else is given, once it is converted to `dtype`.
double identity_of(Op combiner, DType dtype);

}  // namespace fusemm::ir
