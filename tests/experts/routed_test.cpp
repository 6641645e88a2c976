#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "fusemm/fusemm.h"
#include "support/text.h"
#include "tests/experts/products.h"
#include "tests/support/gpu.h"
#include "tests/support/tensors.h"

namespace fusemm::experts_test {
namespace {

using enum DType;
using test::values_of;
using testing::HasSubstr;

struct Sizes {
  int64_t tokens = 1, choices = 1, experts = 1, model = 256, inner = 256;
};

// Low experts are the popular ones. A token may choose one twice, and some choices are out of range.
Tensor indices_of(const Sizes& sizes) {
  std::minstd_rand random;
  const auto below = [&](int64_t limit) { return static_cast<double>(random() % limit); };
  const std::array<double, 4> strays{-1, static_cast<double>(sizes.experts), INT32_MIN, INT32_MAX};
  Tensor indices({S32, {sizes.tokens, sizes.choices}});
  for (int64_t i = 0; i < sizes.tokens * sizes.choices; ++i) {
    indices.set(i, i % 11 == 5 ? strays.at(i % 4) : std::min(below(sizes.experts), below(sizes.experts)));
  }
  return indices;
}

void expect_stable_sort(const Sizes& sizes, Device device) {
  SCOPED_TRACE(format("{} x {} of {}", sizes.tokens, sizes.choices, sizes.experts));
  const Tensor indices = indices_of(sizes);
  Graph graph;
  const Routing routing = route(graph.parameter(indices.type()), sizes.experts);
  for (const Value& part : {routing.counts, routing.tokens, routing.rows}) graph.output(part);
  const std::vector<Tensor> got = compile(graph, {.device = device}).run({&indices, 1});

  const auto key_of = [&](int64_t slot) {
    const auto index = static_cast<int64_t>(indices.at(slot));
    return index < 0 ? sizes.experts : std::min(index, sizes.experts);
  };
  std::vector<int64_t> slots(indices.type().elements());
  std::iota(slots.begin(), slots.end(), 0);
  std::ranges::sort(slots, {}, [&](int64_t slot) { return std::pair(key_of(slot), slot); });
  std::vector<double> counts(sizes.experts), tokens, rows(slots.size(), -1);
  for (const int64_t slot : slots) {
    if (key_of(slot) < sizes.experts) {
      ++counts[key_of(slot)];
      rows[slot] = static_cast<double>(tokens.size());
    }
    tokens.push_back(static_cast<double>(int64_t{slot / sizes.choices}));
  }
  EXPECT_EQ(values_of(got[0]), counts);
  EXPECT_EQ(values_of(got[1]), tokens);
  EXPECT_EQ(values_of(got[2]), rows);
}

Value expert_of(const Value& weights, int64_t expert) {
  const Shape& shape = weights.shape();
  return reshape(slice(weights, {expert, 0, 0}, {expert + 1, shape[1], shape[2]}), {shape[1], shape[2]});
}

// Every expert on every token, with no routing and no grouped product.
Value densely(const Value& x, const Value& indices, const Value& weights, const ExpertWeights& experts,
              const ExpertLayerOptions& options) {
  const auto times = [&](const Value& rows, const Value& weight) {
    if (!options.quantize_to) return dense(convert(rows, BF16), weight, {.result_type = F32});
    const QuantizedValue quantized = quantize_dynamic(rows, E4M3, {.block = {1, 128}});
    return dense(dequantize(quantized.codes, quantized.scale), weight);
  };
  Value sum = full_like(convert(x, F32), 0);
  for (int64_t e = 0; e < experts.gate.shape()[0]; ++e) {
    const Value hidden = silu(times(x, expert_of(experts.gate, e))) * times(x, expert_of(experts.up, e));
    const Value share = reduce_sum(select(equal(indices, static_cast<double>(e)), weights, 0), {1}, true);
    sum = sum + share * times(hidden, expert_of(experts.down, e));
  }
  return convert(sum, BF16);
}

// Int4 has gate and up in one tensor. The weights of dropped choices are NaN.
test::Case layer_of(Format format, const Sizes& sizes, const Options& options,
                    decltype(&densely) build = expert_layer) {
  const auto [tokens, choices, experts, model, inner] = sizes;
  Layer layer{{.options = options}};
  const Tensor chosen = indices_of(sizes);
  Tensor shares = test::uniform({F32, {tokens, choices}}, 1, 0.1, 1);
  for (int64_t i = 0; i < tokens * choices; ++i) {
    if (chosen.at(i) < 0 || chosen.at(i) >= static_cast<double>(experts)) shares.set(i, NAN);
  }
  const Value x = layer.input(Tensor::random({BF16, {tokens, model}}, 2));
  const Value indices = layer.input(chosen);
  const Value weights = layer.input(shares);
  const bool is_joined = format == Format::Int4;
  const Value first = layer.weights(format, {experts, is_joined ? 2 * inner : inner, model});
  const ExpertWeights all{
      .gate = slice(first, {0, 0, 0}, {experts, inner, model}),
      .up = is_joined ? slice(first, {0, inner, 0}, first.shape()) : layer.weights(format, first.shape()),
      .down = layer.weights(format, {experts, model, inner})};
  layer.made.graph.output(build(x, indices, weights, all,
                                {.quantize_to = format == Format::Fp8Block ? std::optional(E4M3) : std::nullopt}));
  return layer.made;
}

constexpr std::array kLayerFormats{Format::Fp8Block, Format::Int4, Format::Bf16};

void expect_dense_result(const Sizes& sizes, const Options& options) {
  for (const Format kind : kLayerFormats) {
    SCOPED_TRACE(format("{}, {} tokens, {}", name_of(kind), sizes.tokens, options.kernel));
    const test::Case routed = layer_of(kind, sizes, options);
    const Program program = compile(routed.graph, routed.options);
    const Tensor got = program.run(routed.inputs)[0];
    const Comparison comparison =
        compare(got, evaluate(layer_of(kind, sizes, options, densely).graph, routed.inputs)[0]);
    EXPECT_TRUE(comparison.within(default_tolerance(BF16))) << to_string(comparison);
    EXPECT_TRUE(got == program.run(routed.inputs)[0]) << "a second run gave other bits";
  }
}

TEST(Routing, IsAStableSort) {
  for (const Sizes& sizes : {Sizes{1, 1, 1}, {0, 2, 3}, {3, 8, 256}, {50, 3, 7}, {700, 3, 20}}) {
    expect_stable_sort(sizes, Device::Cpu);
  }
}

TEST(ExpertLayer, EqualsEveryExpertRunDensely) {
  for (const int64_t tokens : {1, 19}) expect_dense_result({tokens, 3, 5}, {.device = Device::Cpu});
}

TEST(ExpertLayer, TakesFewStepsForFewTokens) {
  for (const Format kind : kLayerFormats) {
    const test::Case made = layer_of(kind, {4, 2, 40}, {.target = "sm_90"});
    const Explanation explanation = explain(made.graph, made.options);
    EXPECT_EQ(explanation.steps.size(), kind == Format::Fp8Block ? 8 : 6) << explanation.text();
    EXPECT_EQ(std::ranges::count(explanation.steps, "matmul", &Explanation::Step::kind), 2);
  }
}

TEST(Routing, ScalesToManyTokens) {
  constexpr int64_t kSlots = 8192 * 8, kExperts = 256;
  Graph graph;
  const Routing routing = route(graph.parameter({S32, {8192, 8}}), kExperts);
  for (const Value& part : {routing.counts, routing.tokens, routing.rows}) graph.output(part);
  const Explanation explanation = explain(graph, {.target = "sm_90"});
  EXPECT_LE(explanation.workspace_bytes, 8 * kSlots * sizeof(std::int32_t));
  for (const Explanation::Step& step : explanation.steps) EXPECT_LE(step.m * step.n, 2 * kSlots * kExperts);
}

TEST(ExpertLayer, BadShapesAreNamed) {
  Graph graph;
  const Value x = graph.parameter({BF16, {4, 8}});
  const Value indices = graph.parameter({S32, {4, 2}});
  const Value w = graph.parameter({BF16, {3, 6, 8}});
  EXPECT_THAT(test::error_of([&] { expert_layer(x, indices, indices, {w, w, w}); }), HasSubstr("and [G,8,I]"));
  EXPECT_THAT(test::error_of([&] { expert_layer(x, indices, x, {w, w, transpose(w)}); }),
              HasSubstr("weights of shape [4,2]"));
  EXPECT_THAT(test::error_of([&] { route(x, 3); }), HasSubstr("integers of shape [T,k]"));
  EXPECT_THAT(test::error_of([&] { route(indices, 0); }), HasSubstr("experts, not 0"));
}

#ifndef FUSEMM_CPU_ONLY
TEST(ExpertLayer, NearbyTokenCountsShareKernelsThatGatherWholeVectors) {
  const auto sources = [](int64_t tokens) {
    const test::Case made = layer_of(Format::Bf16, {tokens, 2, 4}, {.target = "sm_90"});
    std::vector<std::string> texts;
    for (const CompiledKernel& kernel : precompile(made.graph, made.options)) texts.push_back(kernel.source);
    return texts;
  };
  const std::vector<std::string> first = sources(19);
  EXPECT_TRUE(first == sources(27));
  EXPECT_THAT(first, testing::Contains(HasSubstr("Piece<1, 8, Along::Columns>, Rows, Columns> in")));
}
#endif

TEST(GpuRouting, IsAStableSort) {
  SKIP_WITHOUT_GPU();
  for (const Sizes& sizes : {Sizes{3, 8, 256}, {250, 8, 7}, {8192, 8, 256}}) expect_stable_sort(sizes, Device::Cuda);
}

TEST(GpuExpertLayer, EqualsEveryExpertRunDensely) {
  SKIP_WITHOUT_GPU();
  expect_dense_result({3, 3, 5}, {.device = Device::Cuda});
  expect_dense_result({700, 3, 5}, {.device = Device::Cuda});
  expect_dense_result({19, 3, 5}, {.device = Device::Cuda, .kernel = "portable"});
}

}  // namespace
}  // namespace fusemm::experts_test
