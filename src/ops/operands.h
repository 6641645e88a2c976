#pragma once

#include <string_view>

#include "fusemm/ops.h"

// Matmuls of operands that may be quantized. Every front end dequantizes here.

namespace fusemm::ops {

/// The plain tensor, or the codes.
const Value& data_of(const MatmulOperand& operand);
std::optional<Value> order_of(const MatmulOperand& operand);

/// In F32 if it is quantized, and with its columns in its own order. Errors start with `name`.
Value value_of(const MatmulOperand& operand, std::string_view name);
/// The same for the tokens that meet `weight`, with their columns in the weight's order.
Value tokens_for(const MatmulOperand& x, const MatmulOperand& weight, std::string_view name);

/// The type in which an epilogue sees the matmul of two values.
DType accumulator_type(const Value& a, const Value& b, bool has_bias = false);

struct Projection {
  std::string_view name = "weight";  ///< For errors.
  std::optional<Value> counts;       ///< For experts. The rank of x tells `grouped_dense` from `masked_dense`.
  std::optional<Value> bias;
  Precision precision = Precision::Precise;
  std::optional<Value> row_scale;  ///< [M, 1]. The result is as if it had multiplied x.
};

/// x times the transpose of the weight, plus the bias, in at least F32.
Value project(const MatmulOperand& x, const MatmulOperand& weight, const Projection& options);

}  // namespace fusemm::ops
