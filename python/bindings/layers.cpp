// Of fusemm/ops.h, quantized.h, experts.h and attention.h.

#include "backends/native/backend.h"
#include "bindings.h"
#include "casters.h"
#include "fusemm/experts.h"
#include "fusemm/quantized.h"
#include "ops/operands.h"

namespace fusemm::python {
namespace {

using namespace nb::literals;
using Maybe = const std::optional<Value>&;
using Values = std::vector<Value>;

void bind_quantizers(nb::module_& module) {
  module.def("quantize", [](const Value& x, const Value& scale, DType dtype, const Shape& block) {
    return quantize(x, scale, dtype, {.block = block});
  });
  module.def("quantize_dynamic", [](const Value& x, DType dtype, const Shape& block) {
    const QuantizedValue quantized = quantize_dynamic(x, dtype, {.block = block});
    return Values{quantized.codes, quantized.scale};
  });
  module.def("quantize_weights", [](const Value& weight, std::int64_t group_size, bool symmetric, DType scale_type) {
    const QuantizedWeights weights =
        quantize_weights(weight, {.group_size = group_size, .symmetric = symmetric, .scale_type = scale_type});
    Values parts{weights.codes, weights.scale};
    if (weights.zero) parts.push_back(*weights.zero);
    return parts;
  });
}

void bind_matmuls(nb::module_& module) {
  nb::class_<QuantizedValue>(module, "QuantizedValue")
      .def(nb::init<Value, Value, Shape, Maybe, Maybe, Maybe, std::optional<CodeTable>, Maybe, bool>(), "codes"_a,
           "scale"_a, "block"_a, "zero"_a = nb::none(), "offset"_a = nb::none(), "order"_a = nb::none(),
           "table"_a = nb::none(), "global_scale"_a = nb::none(), "global_scale_divides"_a = false);
  module.def(
      "project",
      [](const MatmulOperand& x, const MatmulOperand& weight, Maybe counts, Maybe bias, Precision precision) {
        return ops::project(x, weight, {.counts = counts, .bias = bias, .precision = precision});
      },
      "x"_a, "weight"_a, "counts"_a.none(), "bias"_a = nb::none(), "precision"_a = "precise");
  module.def("batch_matmul", [](const MatmulOperand& left, const MatmulOperand& right, Precision precision) {
    const Value a = ops::value_of(left, "a");
    const Value b = ops::value_of(right, "b");
    return batch_matmul(a, b, {.result_type = ops::accumulator_type(a, b), .precision = precision});
  });
}

Value experts(const Value& x, const Value& indices, const Value& weights, const MatmulOperand& gate_up,
              const MatmulOperand& down, bool interleaved, Maybe gate_up_bias, Maybe down_bias, Activation activation,
              std::optional<DType> quantize_to, std::optional<std::int64_t> block, Precision precision, Maybe scale,
              const GluConstants& constants, bool is_gated, bool weights_inputs, Maybe expert_map) {
  return expert_layer(x, indices, weights, JoinedExperts{gate_up, down, interleaved, gate_up_bias, down_bias, is_gated},
                      {activation, quantize_to, block, precision, scale, constants, weights_inputs, expert_map});
}

Values choose(const Value& logits, std::int64_t k, Scoring scoring, bool renormalize, Maybe bias, std::int64_t groups,
              std::int64_t top_groups, double scale, std::int64_t shared_experts) {
  const auto [indices, weights] =
      choose_experts(logits, k, {scoring, renormalize, bias, groups, top_groups, scale, shared_experts});
  return {indices, weights};
}

Values attend(const Value& query, const Value& keys, const Value& values, Maybe lengths, Maybe slots, Maybe page_table,
              CacheLayout layout, std::optional<double> scale, Maybe query_scale, Maybe key_scale, Maybe value_scale,
              std::int64_t window, double soft_cap, std::optional<DType> result_type, Maybe starts, bool ring,
              Maybe sinks, Maybe query_starts, std::optional<std::int64_t> max_tokens, bool log_sum_exp) {
  const AttentionOptions options{
      lengths, slots,    page_table,  layout, scale, query_scale, key_scale,    value_scale,
      window,  soft_cap, result_type, starts, ring,  sinks,       query_starts, max_tokens.value_or(0)};
  if (!log_sum_exp) return {decode_attention(query, keys, values, options)};
  const AttentionResult result = decode_attention_with_log_sum_exp(query, keys, values, options);
  return {result.output, result.log_sum_exp};
}

std::string attention_refusal(std::int64_t tokens, std::int64_t qk_size, std::int64_t v_size, std::int64_t page_size) {
  return native::attention_refusal({.tokens = tokens,
                                    .qk_size = qk_size,
                                    .v_size = v_size,
                                    .page_size = std::max<std::int64_t>(page_size, 1),
                                    .pages_per_request = page_size == 0 ? 1 : 2},
                                   0);
}

}  // namespace

void bind_layers(nb::module_& module) {
  module.def("activate", activate);
  nb::class_<GluConstants>(module, "GluConstants")
      .def(nb::init<std::optional<double>, double, double>(), "limit"_a.none(), "alpha"_a, "beta"_a);
  module.def(
      "glu",
      [](const Value& x, Activation activation, bool interleaved, const GluConstants& constants) {
        return glu(x, activation, {interleaved, constants});
      },
      "x"_a, "activation"_a, "interleaved"_a = false, "constants"_a = GluConstants());
  module.def("rms_norm", rms_norm, "x"_a, "weight"_a.none(), "epsilon"_a);
  bind_quantizers(module);
  bind_matmuls(module);
  module.def("expert_layer", experts, "x"_a, "indices"_a, "weights"_a, "gate_up"_a, "down"_a, nb::kw_only(),
             "interleaved"_a, "gate_up_bias"_a.none(), "down_bias"_a.none(), "activation"_a, "quantize_to"_a.none(),
             "block"_a.none(), "precision"_a, "scale"_a.none(), "constants"_a = GluConstants(), "is_gated"_a = true,
             "weights_inputs"_a = false, "expert_map"_a = nb::none());
  module.def("choose_experts", choose, "logits"_a, "k"_a, nb::kw_only(), "scoring"_a, "renormalize"_a, "bias"_a.none(),
             "groups"_a, "top_groups"_a, "scale"_a, "shared_experts"_a);
  module.def("decode_attention", attend, "query"_a, "keys"_a, "values"_a, nb::kw_only(), "lengths"_a = nb::none(),
             "slots"_a = nb::none(), "page_table"_a = nb::none(), "layout"_a = "NHD", "scale"_a = nb::none(),
             "query_scale"_a = nb::none(), "key_scale"_a = nb::none(), "value_scale"_a = nb::none(), "window"_a = 0,
             "soft_cap"_a = 0.0, "result_type"_a = nb::none(), "starts"_a = nb::none(), "ring"_a = false,
             "sinks"_a = nb::none(), "query_starts"_a = nb::none(), "max_tokens"_a = nb::none(),
             "log_sum_exp"_a = false);
  module.def("attention_refusal", attention_refusal, nb::kw_only(), "tokens"_a, "qk_size"_a, "v_size"_a, "page_size"_a);
}

}  // namespace fusemm::python
