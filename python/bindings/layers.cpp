// Of fusemm/ops.h, quantized.h, experts.h and attention.h.

#include "bindings.h"
#include "casters.h"
#include "fusemm/experts.h"
#include "fusemm/quantized.h"
#include "ops/grouping.h"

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
  module.def("spread", [](const Value& factor, const Value& codes, const Shape& block, const std::string& caller,
                          const std::string& role) {
    return ops::Grouping{caller, codes.type(), block}.spread(factor, role, DType::F32);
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
  module.def(
      "dense",
      [](const Value& x, const Value& weight, Maybe bias, DType result_type, Precision precision) {
        return dense(x, weight, {.bias = bias, .result_type = result_type, .precision = precision});
      },
      "x"_a, "weight"_a, "bias"_a.none(), "result_type"_a, "precision"_a);
  for (const auto& [name, matmul] : {std::pair("grouped_dense", &grouped_dense), {"masked_dense", &masked_dense}}) {
    module.def(
        name,
        [function = matmul](const Value& x, const Value& weights, const Value& counts, Maybe bias, DType result_type,
                            Precision precision) {
          return function(x, weights, counts, {.bias = bias, .result_type = result_type, .precision = precision});
        },
        "x"_a, "weights"_a, "counts"_a, "bias"_a.none(), "result_type"_a, "precision"_a);
  }
  module.def("batch_matmul", [](const Value& a, const Value& b, DType result_type, Precision precision) {
    return batch_matmul(a, b, {.result_type = result_type, .precision = precision});
  });
}

void bind_routing(nb::module_& module) {
  module.def("route", [](const Value& indices, std::int64_t experts) {
    const Routing routing = route(indices, experts);
    return Values{routing.counts, routing.tokens, routing.rows};
  });
  // Of a routing, `combine` reads only the rows.
  module.def("combine", [](const Value& y, const Value& rows, const Value& weights) {
    return combine(y, {.counts = rows, .tokens = rows, .rows = rows}, weights);
  });
}

Values attend(const Value& query, const Value& keys, const Value& values, Maybe lengths, Maybe slots, Maybe page_table,
              Maybe query_scale, Maybe key_scale, Maybe value_scale, CacheLayout layout, std::optional<double> scale,
              std::int64_t window, double soft_cap, std::optional<DType> result_type, bool log_sum_exp) {
  const AttentionOptions options{.lengths = lengths,
                                 .slots = slots,
                                 .page_table = page_table,
                                 .layout = layout,
                                 .scale = scale,
                                 .query_scale = query_scale,
                                 .key_scale = key_scale,
                                 .value_scale = value_scale,
                                 .window = window,
                                 .soft_cap = soft_cap,
                                 .result_type = result_type};
  if (!log_sum_exp) return {decode_attention(query, keys, values, options)};
  const AttentionResult result = decode_attention_with_log_sum_exp(query, keys, values, options);
  return {result.output, result.log_sum_exp};
}

}  // namespace

void bind_layers(nb::module_& module) {
  module.def("activate", activate);
  module.def(
      "glu",
      [](const Value& x, Activation activation, bool interleaved) {
        return glu(x, activation, {.interleaved = interleaved});
      },
      "x"_a, "activation"_a, "interleaved"_a = false);
  module.def("rms_norm", rms_norm, "x"_a, "weight"_a.none(), "epsilon"_a);
  bind_quantizers(module);
  bind_matmuls(module);
  bind_routing(module);
  module.def("decode_attention", attend, "query"_a, "keys"_a, "values"_a, nb::kw_only(), "lengths"_a = nb::none(),
             "slots"_a = nb::none(), "page_table"_a = nb::none(), "query_scale"_a = nb::none(),
             "key_scale"_a = nb::none(), "value_scale"_a = nb::none(), "layout"_a = "NHD", "scale"_a = nb::none(),
             "window"_a = 0, "soft_cap"_a = 0.0, "result_type"_a = nb::none(), "log_sum_exp"_a = false);
}

}  // namespace fusemm::python
