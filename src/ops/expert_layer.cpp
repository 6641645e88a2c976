// Of fusemm/experts.h: the routed layer.

#include <functional>

#include "fusemm/experts.h"
#include "ir/dtype.h"
#include "ops/operands.h"
#include "support/text.h"

namespace fusemm {
namespace {

// H, once the tokens and the options have been checked.
int64_t checked_width(const Value& x, const Value& indices, const ExpertLayerOptions& options) {
  if (x.rank() != 2 || !ir::is_wide_float(x.dtype()) || indices.rank() != 2 || indices.shape()[0] != x.shape()[0]) {
    fail("expert_layer({}, {}): x must be [T,H] floats of 16 bits or more, and the indices [T,k]", to_string(x.type()),
         to_string(indices.type()));
  }
  if (const auto& scale = options.scale; scale && (!options.quantize_to || scale->type().elements() != 1)) {
    fail("expert_layer: the scale is {}, but must have one element, and needs quantize_to", to_string(scale->type()));
  }
  return x.shape()[1];
}

Value local_indices(const Value& indices, const std::optional<Value>& map) {
  if (!map) return indices;
  if (map->rank() != 1 || map->shape()[0] == 0 || !ir::is_integer(map->dtype()) || !ir::is_integer(indices.dtype())) {
    fail(
        "expert_layer: the map of experts is {} and the indices are {}, but both must be integers, and the map a "
        "vector",
        to_string(map->type()), to_string(indices.type()));
  }
  const Value wide = convert(indices, DType::S64);
  const Value exists = (wide >= 0) & (wide < static_cast<double>(map->shape()[0]));
  return select(exists, convert(take(*map, indices, 0), ir::promote(map->dtype(), DType::S32)), -1);
}

// The parts that every form of experts shares.
class Layer {
 public:
  Layer(const Value& x, const Value& indices, const Value& weights, int64_t experts, const ExpertLayerOptions& options)
      : x_(x),
        weights_(weights),
        options_(options),
        routing_(route(local_indices(indices, options.expert_map), experts)),
        sorted_(operand_of(x, [&](const Value& rows) { return take(rows, routing_.tokens, 0); })) {
    if (weights.shape() != indices.shape()) {
      fail("expert_layer: the weights are {}, but must have the indices' shape [{}]", to_string(weights.type()),
           join(indices.shape(), ","));
    }
  }

  // A first matmul, of the sorted tokens.
  Value project(const MatmulOperand& weight, std::string_view name, const std::optional<Value>& bias = {}) const {
    ops::Projection projection{name, routing_.counts, bias, options_.precision};
    if (options_.weights_inputs)
      projection.row_scale = take(reshape(input_weights(), {weights_.type().elements(), 1}), routing_.choices, 0);
    return ops::project(sorted_, weight, projection);
  }

  Value finish(const Value& hidden, const MatmulOperand& down, const std::optional<Value>& bias = {}) const {
    const Value y =
        ops::project(operand_of(hidden, std::identity()), down, {"down", routing_.counts, bias, options_.precision});
    return combine(convert(y, x_.dtype()), routing_, result_weights());
  }

 private:
  // A weight that is not finite would reach every token through a scale that they share. So it moves to the result.
  bool shares_scale() const { return options_.quantize_to && !options_.scale && !options_.block; }
  Value input_weights() const { return shares_scale() ? select(is_finite(weights_), weights_, 0) : weights_; }
  Value result_weights() const {
    if (!options_.weights_inputs) return weights_;
    return shares_scale() ? select(is_finite(weights_), 1, weights_) : full_like(weights_, 1);
  }

  // Codes and scales are gathered apart, so that the matmul still sees the codes.
  MatmulOperand operand_of(const Value& rows, const std::function<Value(const Value&)>& gather) const {
    if (!options_.quantize_to) return gather(convert(rows, x_.dtype()));
    const DType dtype = *options_.quantize_to;
    const std::optional<Value> scale = options_.scale ? std::optional(reshape(*options_.scale, {})) : std::nullopt;
    QuantizedValue quantized =
        scale ? QuantizedValue{quantize(rows, *scale, dtype), *scale}
              : quantize_dynamic(rows, dtype, {options_.block ? Shape{1, *options_.block} : Shape()});
    quantized.codes = gather(quantized.codes);
    if (quantized.scale.rank() > 0) quantized.scale = gather(quantized.scale);
    return quantized;
  }

  const Value& x_;
  const Value& weights_;
  const ExpertLayerOptions& options_;
  Routing routing_;
  MatmulOperand sorted_;
};

}  // namespace

Value expert_layer(const Value& x, const Value& indices, const Value& weights, const ExpertWeights& experts,
                   const ExpertLayerOptions& options) {
  const int64_t width = checked_width(x, indices, options);
  const Shape& gate = experts.gate.shape();
  if (gate.size() != 3 || gate[2] != width || experts.up.shape() != gate ||
      experts.down.shape() != Shape{gate[0], width, gate[1]}) {
    fail("expert_layer: gate, up and down are {0}, {1} and {2}, but must be [G,I,{3}], [G,I,{3}] and [G,{3},I]",
         to_string(experts.gate.type()), to_string(experts.up.type()), to_string(experts.down.type()), width);
  }
  const Layer layer(x, indices, weights, gate[0], options);
  const Value gates = layer.project(experts.gate, "gate");
  return layer.finish(glu(gates, layer.project(experts.up, "up"), options.activation, options.glu), experts.down);
}

Value expert_layer(const Value& x, const Value& indices, const Value& weights, const JoinedExperts& experts,
                   const ExpertLayerOptions& options) {
  const int64_t width = checked_width(x, indices, options);
  const Shape& gate_up = ops::data_of(experts.gate_up).shape();
  const Shape& down = ops::data_of(experts.down).shape();
  if (down.size() != 3 || down[1] != width || gate_up != Shape{down[0], (experts.is_gated ? 2 : 1) * down[2], width}) {
    fail("expert_layer: gate_up and down are [{0}] and [{1}], but must be [G,{3}I,{2}] and [G,{2},I]",
         join(gate_up, ","), join(down, ","), width, experts.is_gated ? "2" : "");
  }
  const auto& [limit, alpha, beta] = options.glu;
  if (!experts.is_gated && (experts.interleaved || limit || alpha != 1 || beta != 0))
    fail("expert_layer: experts without a gate are not interleaved, and take no limit, alpha or beta");
  const Layer layer(x, indices, weights, down[0], options);
  const Value first = layer.project(experts.gate_up, "gate_up", experts.gate_up_bias);
  const Value hidden = experts.is_gated ? glu(first, options.activation, {experts.interleaved, options.glu})
                                        : activate(first, options.activation);
  return layer.finish(hidden, experts.down, experts.down_bias);
}

}  // namespace fusemm
