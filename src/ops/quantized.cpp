#include "fusemm/quantized.h"

#include <algorithm>

#include "host/scalar.h"
#include "ir/dtype.h"
#include "ir/layout.h"
#include "ops/operands.h"
#include "support/text.h"

namespace fusemm {
namespace {

// Empty where the scale's shape has to tell it.
Shape block_of(const QuantizedWeights& weights) {
  if (weights.group_size != 0) return {weights.group_rows, weights.group_size};
  if (weights.group_rows == 1) return {};
  const int64_t groups = weights.scale.rank() == 2 ? weights.scale.shape()[1] : 1;
  return {weights.group_rows, std::max<int64_t>(weights.codes.shape()[1] / std::max<int64_t>(groups, 1), 1)};
}

QuantizedValue described(const QuantizedWeights& weights) {
  const QuantizedValue value{weights.codes, weights.scale,        block_of(weights),
                             weights.zero,  weights.offset,       weights.order,
                             weights.table, weights.global_scale, weights.global_scale_divides};
  // Left to its shape, a checkpoint's [groups, N] would pass for blocks of rows.
  const auto check = [&](const std::optional<Value>& factor, std::string_view role) {
    const int64_t rows = weights.codes.shape()[0];
    if (!factor || !value.block.empty() || factor->type().elements() == 1 || factor->shape()[0] == rows) return;
    fail("linear({}): the {} is {}, but must have shape [{},groups] unless group_rows is set",
         to_string(weights.codes.type()), role, to_string(factor->type()), rows);
  };
  check(weights.zero, "zero point");
  check(weights.scale, "scale");
  check(weights.offset, "offset");
  return value;
}

Value scaled_tokens(const Value& x, const Value& scale) {
  const Shape tokens(x.shape().begin(), x.shape().end() - 1);
  const Shape column = ir::concatenated(tokens, {1});
  if (scale.rank() != 0 && scale.shape() != tokens && scale.shape() != column) {
    fail("linear({}): the token scale is {}, but must be a scalar or have shape [{}]", to_string(x.type()),
         to_string(scale.type()), join(column, ","));
  }
  const Value wide = convert(x, ir::promote(x.dtype(), DType::F32));
  return wide * convert(scale.rank() == 0 ? scale : reshape(scale, column), wide.dtype());
}

Value linear_of(const MatmulOperand& tokens, const QuantizedWeights& weights, const LinearOptions& options) {
  const Value& x = ops::data_of(tokens);
  const bool is_quantized = std::holds_alternative<QuantizedValue>(tokens);
  const auto refuse = [&](std::string_view cause) {
    fail("linear({}, {}): {}", to_string(x.type()), to_string(weights.codes.type()), cause);
  };
  if (x.rank() < 1 || weights.codes.rank() != 2 || x.shape().back() != weights.codes.shape()[1]) {
    refuse("x must be [...,K] and the codes [N,K], with the same K");
  }
  if (!is_quantized && !ir::is_float(x.dtype())) refuse("x must be a float");
  if (const int64_t rows = weights.codes.shape()[0]; options.bias && options.bias->shape() != Shape{rows}) {
    refuse(format("the bias is {}, but must have shape [{}]", to_string(options.bias->type()), rows));
  }
  const QuantizedValue weight = described(weights);
  Value a = ops::tokens_for(tokens, weight, "linear");
  if (options.token_scale) a = scaled_tokens(a, *options.token_scale);
  const DType usual = is_quantized || ir::is_narrow_float(x.dtype()) ? DType::BF16 : x.dtype();
  return dense(a, ops::value_of(weight, "linear"),
               {.bias = options.bias,
                .activation = options.activation,
                .result_type = options.result_type.value_or(usual),
                .precision = options.precision});
}

// The step between codes as it is stored. Where it is 0, any other serves as well and can be divided by.
// One that F16 cannot hold stops at the largest that it can, so the weights beyond it take the last code.
Value stored_scale(const Value& step, DType dtype) {
  constexpr double kLargestF16 = 65504;
  const Value held = dtype == DType::F16 ? select(is_finite(step), minimum(step, kLargestF16), step) : step;
  const Value rounded = convert(held, dtype);
  return select(equal(rounded, 0), 1, rounded);
}

}  // namespace

Value linear(const Value& x, const QuantizedWeights& weights, const LinearOptions& options) {
  return linear_of(x, weights, options);
}

Value linear(const QuantizedValue& x, const QuantizedWeights& weights, const LinearOptions& options) {
  return linear_of(x, weights, options);
}

Tensor activation_order(const Tensor& group_indices, int64_t group_size) {
  const TensorType& type = group_indices.type();
  const auto refuse = [&](std::string_view cause) { fail("activation_order({}): {}", to_string(type), cause); };
  if (type.shape.size() != 1 || !ir::is_integer(type.dtype)) refuse("expected integers of shape [K]");
  if (group_size < 1) refuse(format("the group size is {}, but must be positive", group_size));
  const int64_t k = type.shape[0];
  group_size = std::clamp<int64_t>(k, 1, group_size);

  std::vector<std::vector<int64_t>> groups(ceil_div(k, group_size));
  for (int64_t column = 0; column < k; ++column) {
    const double group = group_indices.at(column);
    if (group < 0 || group >= static_cast<double>(groups.size())) {
      refuse(format("column {} is in group {}, but groups of {} are numbered 0 to {}", column, group, group_size,
                    groups.size() - 1));
    }
    groups[static_cast<std::size_t>(group)].push_back(column);
  }
  Tensor order({DType::S32, {k}});
  for (int64_t next = 0; const std::vector<int64_t>& columns : groups) {
    if (const int64_t expected = std::min(group_size, k - next); std::ssize(columns) != expected) {
      refuse(format("group {} has {} columns, not {}; only the last group may be smaller than the others",
                    next / group_size, columns.size(), expected));
    }
    for (const int64_t column : columns) order.set(next++, static_cast<double>(column));
  }
  return order;
}

QuantizedWeights quantize_weights(const Value& weight, const WeightQuantizeOptions& options) {
  const auto refuse = [&](std::string_view cause) {
    fail("quantize_weights({}): {}", to_string(weight.type()), cause);
  };
  if (weight.rank() != 2 || !ir::is_float(weight.dtype())) refuse("expected floats of shape [N,K]");
  if (options.group_size < 0) refuse(format("the group size is {}; 0 means whole channels", options.group_size));
  const DType own = weight.dtype() == DType::F64 ? DType::F32 : weight.dtype();
  const DType scale_type = options.scale_type.value_or(ir::promote(own, DType::F16));
  if (!ir::is_half(scale_type) && scale_type != DType::F32) {
    refuse(format("scales are f16, bf16 or f32, not {}", name_of(scale_type)));
  }
  const int64_t rows = weight.shape()[0];
  const int64_t k = weight.shape()[1];
  const int64_t size = std::max<int64_t>(options.group_size == 0 ? k : std::min(options.group_size, k), 1);
  const int64_t groups = ceil_div(k, size);

  // Every group's range holds 0, so zeros can fill up the last one.
  const Value padded = pad(weight, 0, {0, 0}, {0, groups * size - k});
  const Value grouped = convert(reshape(padded, {rows, groups, size}), DType::F32);
  const auto steps_in = [](const Value& x, const Value& scale) { return round_even(x / convert(scale, DType::F32)); };
  const auto ungrouped = [&](const Value& codes) {
    return slice(reshape(codes, {rows, groups * size}), {0, 0}, {rows, k});
  };
  if (options.symmetric) {
    const Value scale = stored_scale(amax(grouped, {2}, true) / 7, scale_type);
    return {.codes = ungrouped(convert(clamp(steps_in(grouped, scale), -7, 7), DType::S4)),
            .scale = reshape(scale, {rows, groups}),
            .group_size = size};
  }
  const Value low = minimum(reduce_min(grouped, {2}, true), 0);
  const Value high = maximum(reduce_max(grouped, {2}, true), 0);
  // Halved, since the range of finite weights need not be finite.
  const Value scale = stored_scale((high * 0.5 - low * 0.5) / 7.5, scale_type);
  const Value zero = clamp(steps_in(-low, scale), 0, 15);
  return {.codes = ungrouped(convert(clamp(steps_in(grouped, scale) + zero, 0, 15), DType::U4)),
          .scale = reshape(scale, {rows, groups}),
          .zero = reshape(convert(zero, DType::U4), {rows, groups}),
          .group_size = size};
}

}  // namespace fusemm
