// The routed layer from its logits, and what shares its three launches.

#include <gmock/gmock.h>

#include <cmath>

#include "fusemm/fusemm.h"
#include "support/text.h"
#include "tests/experts/routed_layers.h"
#include "tests/support/gpu.h"
#include "tests/support/seeds.h"
#include "tests/support/tensors.h"

namespace fusemm::experts_test {
namespace {

using enum DType;
using test::values_of;
using testing::ElementsAre;

std::vector<std::string> kinds_of_steps(const RoutedSpec& spec) {
  const test::Case made = routed_case(spec, {.target = "sm_90"});
  std::vector<std::string> kinds;
  for (const Explanation::Step& step : explain(made.graph, made.options).steps) kinds.push_back(step.kind);
  return kinds;
}

std::vector<test::Case> random_cases(Device device, int count) {
  std::vector<test::Case> cases;
  for (const int seed : test::seeds(count)) {
    test::Dice dice(seed);
    const RoutedSpec spec = random_routed_spec(dice, device == Device::Cuda);
    cases.push_back(routed_case(spec, {.device = device}));
    cases.back().name = format("seed {}: {}, {} tokens", seed, name_of(spec.format), spec.tokens);
  }
  return cases;
}

void expect_bad_tokens_to_spoil_no_others(Device device) {
  for (const Format kind : {Format::Fp8Block, Format::Int4}) {
    test::Case made = routed_case({.format = kind, .tokens = 6}, {.device = device});
    const Program program = compile(made.graph, made.options);
    const std::vector<double> clean = values_of(program.run(made.inputs)[0]);
    for (int expert = 0; expert < 8; ++expert) made.inputs[0].set(expert, NAN);
    made.inputs[0].set(8, INFINITY);
    made.inputs[1].set(2 * 256, NAN);
    const std::vector<double> spoiled = values_of(program.run(made.inputs)[0]);
    constexpr int kBad = 3 * 256;
    EXPECT_TRUE(std::ranges::equal(std::span(clean).subspan(kBad), std::span(spoiled).subspan(kBad))) << name_of(kind);
  }
}

#ifndef FUSEMM_CPU_ONLY
TEST(RoutedLayer, IsThreeLaunchesForFewTokens) {
  const auto three = ElementsAre("route", "matmul", "matmul");
  for (const int64_t tokens : {1, 7, 64}) {
    for (const Format kind : kFormats) EXPECT_THAT(kinds_of_steps({kind, tokens}), three) << name_of(kind) << tokens;
    const RouterOptions deepseek{Scoring::Sigmoid, true, {}, 8, 4, 2.5, /*shared_experts=*/1};
    for (const RoutedSpec& spec :
         {RoutedSpec{Format::Fp8Block, tokens, 8, 256, 128, 128, deepseek, /*has_router_bias=*/true},
          {.tokens = tokens, .k = 10, .experts = 1024, .width = 64, .inner = 64},
          {.tokens = tokens, .router = {.renormalize = false}, .has_map = true},
          {.format = Format::Mxfp4, .tokens = tokens, .has_biases = true, .after = After::Residual},
          {.tokens = tokens, .k = 1, .weights_inputs = true},
          {.tokens = tokens, .is_gated = false}}) {
      EXPECT_THAT(kinds_of_steps(spec), three) << tokens << " tokens, " << spec.experts << " experts";
    }
    EXPECT_THAT(kinds_of_steps({.tokens = tokens, .after = After::NextMatmul}),
                ElementsAre("route", "matmul", "matmul", "matmul"));
  }
}

TEST(RoutedLayer, CompilesForOtherGpus) {
  for (const char* target : {"sm_80", "sm_120"}) {
    const test::Case made = routed_case({.tokens = 5}, {.target = target, .backend = "native"});
    EXPECT_THAT(precompile(made.graph, made.options),
                testing::Contains(testing::Field(&CompiledKernel::kernel, testing::StartsWith("route"))));
  }
}

TEST(RoutedLayer, SortsHaveALaunchEach) {
  Graph graph;
  for (int i = 0; i < 2; ++i) graph.output(route(graph.parameter({S32, {8, 8}}), 1024).counts);
  EXPECT_EQ(explain(graph, {.target = "sm_80"}).steps.size(), 2);
}

TEST(RoutedLayer, CopiesNoTokensWhenThereAreMany) {
  EXPECT_THAT(kinds_of_steps({Format::Int4, 1000}), ElementsAre("route", "route", "matmul", "matmul", "map"));
}
#endif

TEST(RoutedLayer, RandomOnesMatchTheReference) { test::expect_all_match_reference(random_cases(Device::Cpu, 40)); }

TEST(RoutedLayer, AWeightOnTheInputIsAScaledToken) {
  const auto result = [](bool weights_inputs) {
    Layer layer;
    const Value x = layer.input(Tensor::random({F32, {3, 16}}, 1));
    const Value indices = layer.input(test::tensor_of({S32, {3, 1}}, {1, 0, 1}));
    const Value weights = layer.input(test::tensor_of({F32, {3, 1}}, {0.5, 4, 2}));
    const JoinedExperts experts{layer.weights(Format::Bf16, {2, 8, 16}), layer.weights(Format::Bf16, {2, 16, 4})};
    layer.made.graph.output(weights_inputs ? expert_layer(x, indices, weights, experts, {.weights_inputs = true})
                                           : expert_layer(x * weights, indices, full_like(weights, 1), experts));
    return evaluate(layer.made.graph, layer.made.inputs)[0];
  };
  EXPECT_EQ(values_of(result(true)), values_of(result(false)));
}

TEST(RoutedLayer, AMapRenumbersExpertsAndDropsThoseOfOthers) {
  const auto result = [](const std::vector<double>& chosen, bool has_map) {
    Layer layer;
    const Value x = layer.input(Tensor::random({F32, {2, 16}}, 1));
    const Value indices = layer.input(test::tensor_of({S64, {2, 3}}, chosen));
    const JoinedExperts experts{layer.weights(Format::Bf16, {2, 8, 16}), layer.weights(Format::Bf16, {2, 16, 4})};
    const Value map = layer.input(test::tensor_of({S32, {4}}, {1, -1, -1, 0}));
    layer.made.graph.output(expert_layer(x, indices, full_like(convert(indices, F32), 1), experts,
                                         {.expert_map = has_map ? std::optional(map) : std::nullopt}));
    return values_of(evaluate(layer.made.graph, layer.made.inputs)[0]);
  };
  EXPECT_EQ(result({0, 1, 3, -1, 4, 3}, true), result({1, -1, 0, -1, -1, 0}, false));
}

TEST(RoutedLayer, BadTokensSpoilNoOthers) { expect_bad_tokens_to_spoil_no_others(Device::Cpu); }

TEST(RoutedLayer, ABadWeightOnTheInputStaysOutOfASharedScale) {
  Layer layer;
  const Value x = layer.input(Tensor::random({F32, {3, 16}}, 1));
  const Value indices = layer.input(test::tensor_of({S32, {3, 1}}, {1, -1, 1}));
  const Value weights = layer.input(test::tensor_of({F32, {3, 1}}, {NAN, INFINITY, 2}));
  const JoinedExperts experts{layer.weights(Format::Bf16, {2, 8, 16}), layer.weights(Format::Bf16, {2, 16, 4})};
  const ExpertLayerOptions options{.quantize_to = E4M3, .block = std::nullopt, .weights_inputs = true};
  layer.made.graph.output(reduce_max(abs(expert_layer(x, indices, weights, experts, options)), {1}));
  EXPECT_THAT(values_of(evaluate(layer.made.graph, layer.made.inputs)[0]),
              ElementsAre(testing::IsNan(), 0, testing::Gt(0)));
}

TEST(GpuRoutedLayer, TuningChecksEveryCandidate) {
  SKIP_WITHOUT_GPU();
  const test::Case made = routed_case({Format::Int4, 5}, {});
  for (const TuningReport::Step& step : tune(made.graph, made.options, TuneOptions{.record = false}).steps) {
    EXPECT_TRUE(step.winner);
    EXPECT_THAT(step.candidates, testing::Each(testing::Field(&TuningReport::Candidate::failure, "")));
  }
}

TEST(GpuRoutedLayer, RandomOnesMatchTheReference) {
  SKIP_WITHOUT_GPU();
  test::expect_all_match_reference(random_cases(Device::Cuda, 60));
}

TEST(GpuRoutedLayer, BadTokensSpoilNoOthers) {
  SKIP_WITHOUT_GPU();
  expect_bad_tokens_to_spoil_no_others(Device::Cuda);
}

// The columns make many strips, of which the last is cut short, so that blocks take several tiles each.
TEST(GpuRoutedLayer, EveryKernelCombinesUnderAnyRouting) {
  SKIP_WITHOUT_GPU();
  std::vector<test::Case> cases;
  const auto add = [&](Format kind, int64_t tokens, int64_t n, double least, double most) {
    Layer layer{{.name = format("{}, {} tokens from {} to {}", name_of(kind), tokens, least, most), .most_steps = 2}};
    const Routing routing = route(layer.input(test::uniform({S32, {tokens, 4}}, 1, least, most)), 9);
    const Value rows = layer.tokens(kind, {tokens * 4, 512}, [&](Tensor each) { return layer.input(std::move(each)); });
    const Value y = grouped_dense(rows, layer.weights(kind, {9, n, 512}), routing.counts, {.result_type = BF16});
    const Value sum = combine(y, routing, layer.input(test::uniform({F32, {tokens, 4}}, 2, 0, 1)));
    layer.made.graph.output(sum + layer.input(Tensor::random(sum.type(), 3)));
    for (const std::string& kernel : test::tuned_kernels()) {
      if (kernel != "tiled") std::ranges::move(on_each_kernel(layer.made, kernel), std::back_inserter(cases));
    }
  };
  add(Format::Fp8Block, 1, 328, 0, 8);
  add(Format::Int4, 50, 4136, -4, 8);
  add(Format::Int4, 50, 200, 3, 3);
  add(Format::Int4, 50, 200, -1, -1);
  test::expect_all_match_reference(cases);
}

}  // namespace
}  // namespace fusemm::experts_test
