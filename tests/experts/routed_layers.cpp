#include "tests/experts/routed_layers.h"

#include "tests/support/tensors.h"

namespace fusemm::experts_test {

using enum DType;

test::Case routed_case(const RoutedSpec& spec, const Options& options) {
  Layer layer{{.options = options}};
  const auto random = [&](DType dtype, const Shape& shape, double deviation = 1) {
    return layer.input(Tensor::random({dtype, shape}, layer.made.inputs.size(), deviation));
  };
  const Value logits = random(BF16, {spec.tokens, spec.experts}), x = random(BF16, {spec.tokens, spec.width});
  RouterOptions router = spec.router;
  if (spec.has_router_bias) router.bias = random(F32, {spec.experts}, 0.1);
  const auto [indices, weights] = choose_experts(logits, spec.k, router);

  const int64_t all = spec.experts + router.shared_experts, local = spec.has_map ? (all + 1) / 2 : all;
  const int64_t first = spec.is_gated ? 2 * spec.inner : spec.inner;
  JoinedExperts experts{.gate_up = layer.weights(spec.format, {local, first, spec.width}),
                        .down = layer.weights(spec.format, {local, spec.width, spec.inner}),
                        .is_gated = spec.is_gated};
  if (spec.has_biases) {
    experts.gate_up_bias = random(BF16, {local, first});
    experts.down_bias = random(BF16, {local, spec.width});
  }
  ExpertLayerOptions settings{.weights_inputs = spec.weights_inputs};
  if (!spec.is_gated) settings.activation = Activation::ReluSquared;
  if (spec.format >= Format::Fp8Tensor && spec.format <= Format::Fp8Block) settings.quantize_to = E4M3;
  if (spec.format == Format::Fp8Row) settings.block = 0;
  if (spec.format == Format::Fp8Tensor) settings.scale = layer.input(test::tensor_of({F32, {}}, {0.125}));
  if (spec.has_map) {
    Tensor map({S32, {all}});
    for (int64_t i = 0, next = local; i < all; ++i) map.set(i, i % 2 == 0 ? static_cast<double>(--next) : -1);
    settings.expert_map = layer.input(map);
  }
  Value y = expert_layer(x, indices, weights, experts, settings);
  const auto project = [&](const Value& rows) { return dense(rows, random(BF16, {spec.width, spec.width}, 0.05)); };
  if (spec.after != After::Nothing) y = y + (spec.after == After::SharedExpert ? project(x) : x);
  if (spec.after >= After::Norm) {
    layer.made.graph.output(y);
    y = rms_norm(y, random(BF16, {spec.width}), 1);
  }
  layer.made.graph.output(spec.after == After::NextMatmul ? project(y) : y);
  return layer.made;
}

RoutedSpec random_routed_spec(test::Dice& dice, bool is_large) {
  RoutedSpec spec{.format = dice.pick(std::vector(kFormats.begin(), kFormats.end())),
                  .tokens = is_large ? dice.pick({1, 2, 5, 16, 33, 64, 65, 300}) : dice.pick({0, 1, 2, 5, 70}),
                  .k = dice.pick({1, 2, 3}),
                  .experts = is_large ? dice.pick({6, 12, 66}) : 6,
                  .width = is_large ? dice.pick({128, 384, 1280}) : 128,
                  .inner = is_large ? dice.pick({128, 512}) : 128,
                  .router = {.scoring = dice.one_in(2) ? Scoring::Softmax : Scoring::Sigmoid,
                             .renormalize = dice.one_in(2),
                             .scale = dice.pick({1.0, 2.5}),
                             .shared_experts = dice.one_in(4) ? 1 : 0},
                  .has_router_bias = dice.one_in(3),
                  .has_biases = dice.one_in(3),
                  .is_gated = !dice.one_in(4),
                  .weights_inputs = dice.one_in(4),
                  .has_map = dice.one_in(4),
                  .after = static_cast<After>(dice.below(5))};
  if (dice.one_in(3)) std::tie(spec.router.groups, spec.router.top_groups) = std::pair(3, 2);
  if (spec.experts > 12) spec.width = spec.inner = 128;
  return spec;
}

}  // namespace fusemm::experts_test
