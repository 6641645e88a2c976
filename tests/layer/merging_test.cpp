#include <gmock/gmock.h>

#include "compiler/lowering.h"
#include "fusemm/explain.h"
#include "fusemm/program.h"
#include "ir/public.h"
#include "tests/gemm/sweep.h"
#include "tests/layer/parts.h"

namespace fusemm::layer_test {
namespace {

using enum DType;
using test::Case;

/// Each way to treat the heads, and each scheme, at least once.
std::vector<Config> head_configs() {
  return {{.tokens = 1},
          {.scheme = Scheme::Half, .tokens = 3, .rope = Rope::None, .cache = {}},
          {.dtype = F16, .tokens = 9, .heads = 6, .kv_heads = 3, .head_size = 64, .cache = F16, .outlier = 60000},
          {.scheme = Scheme::Fp8Tokens, .tokens = 16, .has_head_norms = true, .cache = E4M3},
          {.scheme = Scheme::Fp8Blocks, .tokens = 37, .kv_heads = 2, .rope = Rope::Interleaved, .has_head_norms = true},
          {.scheme = Scheme::Int4Fp8Tokens, .tokens = 7, .rotated = 32, .cache = {}},
          {.scheme = Scheme::Int8Tokens, .tokens = 2, .rope = Rope::Interleaved, .rotated = 64},
          {.tokens = 4, .heads = 2, .kv_heads = 2, .head_size = 64, .rotated = 16, .has_head_norms = true},
          {.tokens = 11, .heads = 2, .head_size = 256, .has_head_norms = true},
          {.scheme = Scheme::Fp8Blocks, .tokens = 40, .heads = 2, .head_size = 256, .rotated = 64}};
}

std::vector<Case> cases_on(Device device) {
  std::vector<Case> cases;
  for (const Config& config : head_configs()) cases.push_back(attention_inputs(config));
  for (const Scheme scheme : kSchemes) cases.push_back(output_and_gate({.scheme = scheme, .outlier = 30000}));
  cases.push_back(output_and_gate({.tokens = 1, .hidden = 1024}));
  // Times its gain, the outlier is beyond f16.
  cases.push_back(output_and_gate({.dtype = F16, .outlier = 60000}));
  cases.push_back(whole_layer({}));
  // Heads that are beyond an epilogue's reach, and too many tokens for a prologue.
  for (const Config& config : {Config{.heads = 1, .head_size = 512, .has_head_norms = true}, Config{.head_size = 96},
                               Config{.tokens = 70, .has_head_norms = true}, Config{.tokens = 520, .heads = 1}}) {
    cases.emplace_back(attention_inputs(config)).most_steps.reset();
  }
  for (Case& each : cases) each.options.device = device;
  return cases;
}

Explanation for_hopper(Case each) {
  each.options.target = "sm_90";
  return explain(each.graph, each.options);
}

TEST(Layer, MatchesTheReference) { test::expect_all_match_reference(cases_on(Device::Cpu)); }

TEST(Layer, TakesFiveStepsUpToSixtyFourTokens) {
  for (const Scheme scheme : kSchemes) {
    for (const int64_t tokens : {1, 16, 33, 64}) {
      const Config config{.scheme = scheme,
                          .tokens = tokens,
                          .hidden = 4096,
                          .inner = 14336,
                          .heads = 32,
                          .kv_heads = 8,
                          .has_head_norms = tokens == 16,
                          .is_only_planned = true};
      const Explanation explanation = for_hopper(whole_layer(config));
      EXPECT_EQ(explanation.steps.size(), 5) << config.description() << "\n" << explanation.text();
    }
  }
}

TEST(Layer, EveryWayToTreatTheHeadsIsOneStepThatCompiles) {
  for (const Config& config : head_configs()) {
    Case each = attention_inputs(config);
    ASSERT_EQ(for_hopper(each).steps.size(), 1) << each.name << "\n" << for_hopper(each).text();
    each.options.target = "sm_90";
    if (!config.has_head_norms) continue;
    EXPECT_FALSE(precompile(each.graph, each.options).empty()) << each.name;
  }
}

TEST(Layer, OnlyABf16NormIsSplit) {
  const auto has_prologue = [](DType dtype) {
    const Explanation explanation = for_hopper(output_and_gate({.dtype = dtype}));
    return explanation.steps.at(1).formulas.at(0).starts_with("first ");
  };
  EXPECT_FALSE(has_prologue(BF16));
  EXPECT_TRUE(has_prologue(F16));
}

TEST(Layer, OtherSumsThanOfSquaresAreNotSplit) {
  Case each{.name = "terms whose matmul would overflow", .options = {.device = Device::Cpu}};
  Graph& graph = each.graph;
  const Value x = graph.parameter({BF16, {4, 64}}), w = graph.parameter({BF16, {256, 64}});
  const Value terms = exp(tanh(convert(dense(x, w), F32)) + 80);
  const Value values = abs(graph.parameter({BF16, {64, 256}})) + 100;
  graph.output(dense(convert(terms / (reduce_sum(terms, {1}, true) + 1), BF16), values));
  test::expect_all_match_reference({each});
}

TEST(Layer, ALoneQuantizerKeepsItsMap) {
  Layer layer({.scheme = Scheme::Fp8Blocks});
  layer.output(layer.project(layer.tokens(256), 256));
  EXPECT_EQ(for_hopper(layer.finish(2)).steps.size(), 2);
}

TEST(Layer, KernelsWithoutAPrologueLeaveTheMapsApart) {
  Case each = attention_inputs({});
  each.options.kernel = "portable";
  const Explanation explanation = for_hopper(each);
  EXPECT_GT(explanation.steps.size(), 2);
  EXPECT_EQ(explanation.steps.front().kind, "map");
}

TEST(Layer, MergingLeavesThePackingAlone) {
  const auto packing = [](int64_t tokens) {
    Case each = output_and_gate({.tokens = tokens});
    each.options.device = Device::Cpu;
    return compile(each.graph, each.options).packing();
  };
  EXPECT_EQ(packing(1), packing(100));
  EXPECT_EQ(packing(16), packing(100));
}

TEST(GpuLayer, MatchesTheReference) {
  SKIP_WITHOUT_GPU();
  test::expect_all_match_reference(cases_on(Device::Cuda));
}

TEST(GpuLayer, EveryKernelTakesAPrologueAndSections) {
  SKIP_WITHOUT_GPU();
  std::vector<Case> cases;
  for (const Config& config : {Config{.tokens = 13, .hidden = 1152, .has_head_norms = true},
                               Config{.scheme = Scheme::Fp8Tokens, .tokens = 1, .hidden = 17408, .head_size = 64},
                               Config{.tokens = 20, .heads = 2, .head_size = 256, .has_head_norms = true},
                               Config{.scheme = Scheme::Fp8Blocks, .tokens = 60, .hidden = 1024, .heads = 14}}) {
    Case each = attention_inputs(config);
    each.reference_key = each.name;
    each.most_steps.reset();  // With few blocks, a prologue may be too slow.
    const compiler::Lowering lowering =
        compiler::lower(ir_of(each.graph), each.options, compiler::platform_to_run_on(each.options));
    ASSERT_EQ(lowering.steps.size(), 1);
    for (const auto& [backend, candidate] : lowering.jobs[lowering.steps[0].job].choice.contenders()) {
      cases.emplace_back(each).options.kernel = candidate.kernel;
      cases.back().name += ", " + candidate.kernel;
    }
  }
  test::expect_all_match_reference(cases);
}

}  // namespace
}  // namespace fusemm::layer_test
