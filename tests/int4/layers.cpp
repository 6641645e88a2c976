#include "tests/int4/layers.h"

#include "fusemm/quantized.h"
#include "ir/dtype.h"
#include "support/text.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;

Tensor shuffled_order(int64_t k_size, int64_t group) {
  constexpr int64_t kPrime = 7919;
  Tensor groups({S32, {k_size}});
  for (int64_t i = 0; i < k_size; ++i) groups.set(i * kPrime % k_size, static_cast<int>(i / group));
  return activation_order(groups, group);
}

std::string name_of(const Layer& layer) {
  const auto part = [](std::string_view role, std::optional<DType> dtype) {
    return dtype ? format(" {} {}", name_of(*dtype), role) : "";
  };
  return format("{}x{}x{}/{}{}{}{}{}{}{}{}{}", layer.m, layer.n, layer.k, layer.group, part("x", layer.x),
                part("codes", layer.codes), part("scale", layer.scale), part("zero", layer.zero),
                part("offset", layer.offset), layer.ordered ? " ordered" : "", layer.epilogue ? " epilogue" : "",
                layer.transposed ? " transposed" : "");
}

// With nibbles in 32-bit words along K, as in a GPTQ file, and the weights on the left of the matmul.
Case words_case(int64_t m) {
  Case each{.name = format("{} tokens by words", m), .options = {.constants = {1, 2}}, .most_steps = 1};
  const Value x = each.graph.parameter({F16, {m, 256}});
  const Value words = each.graph.parameter({S32, {32, 1, 72}});
  const Value scale = each.graph.parameter({F16, {2, 72}});
  const Value shifts = each.graph.iota({S32, {32, 8, 72}}, 1) * 4;
  const Value codes = reshape((shift_right_logical(words, shifts) & 15) - 8, {256, 72});
  const Value weights = dequantize(codes, scale, {.result_type = F32});
  each.graph.output(transpose(dot_general(weights, x, {.lhs_contracting = {0}, .rhs_contracting = {1}})));
  return each;
}

Case batched_case(int64_t m) {
  Case each{.name = format("{} tokens batched", m), .options = {.constants = {1, 2}}, .most_steps = 1};
  const Value x = each.graph.parameter({BF16, {3, m, 192}});
  const Value codes = each.graph.parameter({S4, {3, 72, 192}});
  const Value scale = each.graph.parameter({BF16, {1, 72, 3}});
  each.graph.output(batch_matmul(x, dequantize(codes, scale), {.transpose_b = true}));
  return each;
}

// FP8 tokens with their own scales, as a quantizer gives them, under a GPTQ order.
Case quantized_tokens_case(int64_t m) {
  Case each{.name = format("{} FP8 tokens ordered", m), .options = {.constants = {2, 3, 4, 5}}, .most_steps = 2};
  Graph& graph = each.graph;
  const QuantizedValue x{graph.parameter({E4M3, {m, 384}}), graph.parameter({F32, {m, 1}})};
  graph.output(linear(x, {.codes = graph.parameter({U4, {72, 384}}),
                          .scale = graph.parameter({F16, {72, 3}}),
                          .zero = graph.parameter({U4, {72, 3}}),
                          .order = graph.parameter({S32, {384}})}));
  each.inputs = random_inputs(graph);
  each.inputs.back() = shuffled_order(384, 128);
  return each;
}

}  // namespace

Case case_of(const Layer& layer) {
  Case each{.name = name_of(layer), .most_steps = layer.ordered ? 2 : 1};
  Graph& graph = each.graph;
  const auto constant = [&](DType dtype, const Shape& shape) {
    each.options.constants.push_back(static_cast<int>(graph.parameter_types().size()));
    return graph.parameter({dtype, shape}, {layer.transposed && shape.size() == 2 ? Shape{1, layer.n} : Shape{}});
  };
  const Shape groups{layer.n, ceil_div(layer.k, layer.group)};
  const Value x = graph.parameter({layer.x, {layer.m, layer.k}}, {{std::max(layer.x_stride, layer.k), 1}});
  QuantizedWeights weights{.codes = constant(layer.codes, {layer.n, layer.k}),
                           .scale = constant(layer.scale, groups),
                           .group_size = layer.group};
  if (layer.zero) weights.zero = constant(*layer.zero, groups);
  if (layer.offset) weights.offset = constant(*layer.offset, groups);
  if (layer.ordered) weights.order = constant(S32, {layer.k});
  const std::size_t last_weight = each.options.constants.back();
  LinearOptions options;
  if (layer.epilogue) {
    options = {.bias = constant(BF16, {layer.n}),
               .activation = Activation::Relu,
               .token_scale = graph.parameter({F32, {layer.m}})};
  }
  graph.output(linear(x, weights, options));
  each.inputs = random_inputs(graph);
  if (layer.ordered) each.inputs[last_weight] = shuffled_order(layer.k, layer.group);
  return each;
}

std::vector<Case> tuned_cases() {
  std::vector<Layer> layers{
      {.group = 32},
      {.group = 64, .x = F16, .scale = F16},
      {.group = 256, .scale = F32, .transposed = true},
      {.group = 512},
      {.group = 512, .codes = U4, .zero = U4},
      {.group = 512, .codes = U4, .offset = BF16},
      {.codes = U4, .offset = BF16},
      {.codes = U4, .zero = U4, .epilogue = true},
      {.codes = U4, .zero = U8},
      {.codes = U4, .zero = S32},
      {.group = 32, .codes = U4, .zero = S64},
      {.x = F16, .codes = U4, .scale = F16, .zero = F16},
      {.x = E4M3, .scale = F32, .epilogue = true},
      {.x = E4M3, .codes = U4, .zero = U4},
      {.n = 64, .k = 7392},
      {.n = 67, .k = 96, .group = 64, .codes = U4, .zero = U4},
      {.n = 1, .k = 96, .group = 32},
      {.x_stride = 576},
      {.k = 320, .codes = U4, .zero = U4, .ordered = true, .transposed = true},
      {.x = E4M3, .ordered = true, .epilogue = true},
  };
  std::vector<Case> cases;
  for (const int64_t m : {1, 200}) {
    for (Layer& layer : layers) {
      layer.m = m;
      cases.push_back(case_of(layer));
    }
    cases.push_back(words_case(m));
    cases.push_back(batched_case(m));
    cases.push_back(quantized_tokens_case(m));
  }
  return cases;
}

std::vector<Case> portable_cases() {
  return {case_of({.k = 131}), case_of({.k = 240, .group = 48}), case_of({.x = F32}),
          case_of({.x = E4M3, .codes = U4, .offset = BF16})};
}

}  // namespace fusemm::test
