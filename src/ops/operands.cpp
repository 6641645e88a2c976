#include "ops/operands.h"

#include <cmath>

#include "fusemm/experts.h"
#include "ir/public.h"
#include "ops/grouping.h"
#include "support/text.h"

namespace fusemm::ops {
namespace {

Value reordered(const Value& x, const std::optional<Value>& order) { return order ? take(x, *order, -1) : x; }

Value looked_up(const Value& codes, const CodeTable& table, const Grouping& grouping) {
  if (codes.dtype() != DType::U4 && codes.dtype() != DType::U8) grouping.refuse("a table needs u4 or u8 codes");
  Tensor values({DType::F32, {std::ssize(table)}});
  for (int i = 0; i < std::ssize(table); ++i) {
    if (!std::isfinite(table[i])) grouping.refuse(format("value {} of the table is {}", i, table[i]));
    values.set(i, table[i]);
  }
  return take(ir::constant_beside(codes, std::move(values)), codes, 0);
}

Value global_scale_of(const QuantizedValue& x, std::string_view name) {
  const Grouping rows{name, x.codes.type()};
  const Value& global = x.global_scale.value();
  if (!ir::is_float(global.dtype()) ||
      (global.rank() >= x.codes.rank() && global.type().elements() != 1 && global.shape().back() != 1)) {
    rows.refuse(format("the global scale is {}, but must be a float, and the same along K", to_string(global.type())));
  }
  return rows.spread(global.type().elements() == 1 ? reshape(global, {}) : global, "global scale", DType::F32);
}

Value dequantized(const QuantizedValue& x, const std::optional<Value>& order, std::string_view name,
                  std::string_view whose = "") {
  const Grouping grouping{name, x.codes.type(), x.block};
  grouping.check_scale(x.scale);
  const auto spread = [&](const Value& factor, std::string_view role) {
    // One zero point or offset may serve all the blocks of the scales.
    const bool serves_all = factor.type().elements() == 1 && (x.block.empty() || &factor != &x.scale);
    return grouping.spread(serves_all ? reshape(factor, {}) : factor, format("{}{}", whose, role), DType::F32);
  };
  // Codes are reordered before they widen, so that the matmul still sees their narrow type.
  const Value codes = reordered(x.codes, order);
  Value value = x.table ? looked_up(codes, *x.table, grouping) : convert(codes, DType::F32);
  if (x.zero) value = value - spread(*x.zero, "zero point");
  Value scale = spread(x.scale, "scale");
  if (x.global_scale) {
    const Value global = global_scale_of(x, name);
    scale = x.global_scale_divides ? scale / global : scale * global;
  }
  value = value * scale;
  return x.offset ? value + spread(*x.offset, "offset") : value;
}

}  // namespace

const Value& data_of(const MatmulOperand& operand) {
  const auto* quantized = std::get_if<QuantizedValue>(&operand);
  return quantized != nullptr ? quantized->codes : std::get<Value>(operand);
}

std::optional<Value> order_of(const MatmulOperand& operand) {
  const auto* quantized = std::get_if<QuantizedValue>(&operand);
  return quantized != nullptr ? quantized->order : std::nullopt;
}

Value value_of(const MatmulOperand& operand, std::string_view name) {
  const auto* quantized = std::get_if<QuantizedValue>(&operand);
  return quantized != nullptr ? dequantized(*quantized, quantized->order, name) : data_of(operand);
}

Value tokens_for(const MatmulOperand& x, const MatmulOperand& weight, std::string_view name) {
  const Grouping tokens{name, data_of(x).type()};
  const std::optional<Value> order = order_of(weight);
  if (tokens.type.shape.empty()) tokens.refuse("needs at least one dimension");
  if (order_of(x)) tokens.refuse("only a weight may have an order");
  if (const int64_t k = tokens.type.shape.back(); order && order->shape() != Shape{k}) {
    tokens.refuse(format("the order is {}, but must have shape [{}]", to_string(order->type()), k));
  }
  const auto* quantized = std::get_if<QuantizedValue>(&x);
  if (quantized == nullptr) return reordered(data_of(x), order);
  const auto follows_columns = [&](const std::optional<Value>& factor) {
    return factor && factor->rank() == quantized->codes.rank() && factor->shape().back() > 1;
  };
  const bool is_grouped =
      follows_columns(quantized->scale) || follows_columns(quantized->zero) || follows_columns(quantized->offset);
  const Value value = dequantized(*quantized, is_grouped ? std::nullopt : order, name, "tokens' ");
  return is_grouped ? reordered(value, order) : value;
}

DType accumulator_type(const Value& a, const Value& b, bool has_bias) {
  const auto is_byte = [](const Value& x) { return x.dtype() == DType::S8 || x.dtype() == DType::U8; };
  if (is_byte(a) && is_byte(b) && !has_bias) return DType::S32;
  return a.dtype() == DType::F64 || b.dtype() == DType::F64 ? DType::F64 : DType::F32;
}

Value project(const MatmulOperand& x, const MatmulOperand& weight, const Projection& options) {
  Value a = tokens_for(x, weight, "x");
  if (options.row_scale) a = a * convert(*options.row_scale, a.dtype());
  const Value b = value_of(weight, options.name);
  const DenseOptions layer{.bias = options.bias,
                           .result_type = accumulator_type(a, b, options.bias.has_value()),
                           .precision = options.precision};
  const auto by_experts = a.rank() == 2 ? grouped_dense : masked_dense;
  const Value y = options.counts ? by_experts(a, b, *options.counts, layer) : dense(a, b, layer);
  return y.dtype() == DType::S32 ? convert(y, DType::F32) : y;
}

}  // namespace fusemm::ops
