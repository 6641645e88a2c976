#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <numeric>
#include <random>
#include <set>

#include "fusemm/fusemm.h"
#include "support/text.h"
#include "tests/experts/matmuls.h"
#include "tests/support/expected.h"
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
  for (const Value& part : {routing.counts, routing.tokens, routing.rows, routing.choices}) graph.output(part);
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
  EXPECT_EQ(values_of(got[3]), std::vector<double>(slots.begin(), slots.end()));
}

Value expert_of(const Value& weights, int64_t expert) {
  const Shape& shape = weights.shape();
  return reshape(slice(weights, {expert, 0, 0}, {expert + 1, shape[1], shape[2]}), {shape[1], shape[2]});
}

QuantizedValue quantized(const Value& rows) { return quantize_dynamic(rows, E4M3, {.block = {1, 128}}); }
Value dequantized(const QuantizedValue& rows) { return dequantize(rows.codes, rows.scale); }

Tensor shares_of(const Tensor& indices, int64_t experts) {
  Tensor shares = test::uniform({F32, indices.type().shape}, 1, 0.1, 1);
  for (int64_t i = 0; i < indices.type().elements(); ++i) {
    if (indices.at(i) < 0 || indices.at(i) >= static_cast<double>(experts)) shares.set(i, NAN);
  }
  return shares;
}

// Int4 has gate and up in one tensor.
ExpertWeights experts_of(Layer& layer, Format format, const Sizes& sizes) {
  const auto [tokens, choices, experts, model, inner] = sizes;
  const bool is_joined = format == Format::Int4;
  const Value first = layer.weights(format, {experts, is_joined ? 2 * inner : inner, model});
  return {.gate = slice(first, {0, 0, 0}, {experts, inner, model}),
          .up = is_joined ? slice(first, {0, inner, 0}, first.shape()) : layer.weights(format, first.shape()),
          .down = layer.weights(format, {experts, model, inner})};
}

// The operands of a layer, and ways to compute with them. The weights of dropped choices are NaN.
class Routed {
 public:
  Routed(Format format, const Sizes& sizes, const Options& options = {})
      : layer_{{.options = options}},
        sizes_(sizes),
        is_fp8_(format == Format::Fp8Block),
        x_(layer_.input(Tensor::random({BF16, {sizes.tokens, sizes.model}}, 2))),
        indices_(layer_.input(indices_of(sizes))),
        shares_(layer_.input(shares_of(indices_of(sizes), sizes.experts))),
        experts_(experts_of(layer_, format, sizes)) {}

  test::Case fused() {
    return giving(
        {expert_layer(x_, indices_, shares_, experts_, {.quantize_to = is_fp8_ ? std::optional(E4M3) : std::nullopt})});
  }

  // Every expert on every token, with no routing and no grouped matmul.
  test::Case densely() {
    const auto operand = [&](const Value& rows) {
      return is_fp8_ ? dequantized(quantized(rows)) : convert(rows, BF16);
    };
    Value sum = full_like(convert(x_, F32), 0);
    for (int64_t e = 0; e < sizes_.experts; ++e) {
      const Value share = reduce_sum(select(chooses(e), shares_, 0), {1}, true);
      sum = sum + share * times(operand(hidden(operand(x_), e)), experts_.down, e);
    }
    return giving({convert(sum, BF16)});
  }

  // What `fused` does for FP8. It gives the tokens' codes and scales, those of each choice's SwiGLU, and the result.
  test::Case in_stages() {
    const Routing routing = route(indices_, sizes_.experts);
    const auto project = [&](const Value& rows, const Value& weights, DType result) {
      return grouped_dense(rows, weights, routing.counts, {.result_type = result});
    };
    const QuantizedValue tokens = quantized(x_);
    const Value sorted = dequantized({take(tokens.codes, routing.tokens, 0), take(tokens.scale, routing.tokens, 0)});
    const QuantizedValue inner =
        quantized(silu(project(sorted, experts_.gate, F32)) * project(sorted, experts_.up, F32));
    // Dropped choices sort last, and their rows are zero.
    const Value rows = reshape(select(routing.rows < 0, static_cast<double>(slots() - 1), routing.rows), {-1});
    return giving({tokens.codes, tokens.scale, take(inner.codes, rows, 0), take(inner.scale, rows, 0),
                   combine(project(dequantized(inner), experts_.down, BF16), routing, shares_)});
  }

  // Those three stages densely, each from the codes and scales of the one before.

  test::Case tokens_stage() {
    const QuantizedValue tokens = quantized(x_);
    return giving({tokens.codes, tokens.scale});
  }

  test::Case inner_stage(const Tensor& codes, const Tensor& scales) {
    const Value tokens = dequantized({layer_.input(codes), layer_.input(scales)});
    Value chosen = layer_.input(Tensor({F32, {sizes_.tokens, sizes_.choices, sizes_.inner}}));
    for (int64_t e = 0; e < sizes_.experts; ++e) {
      chosen = select(reshape(chooses(e), {sizes_.tokens, -1, 1}), reshape(hidden(tokens, e), {sizes_.tokens, 1, -1}),
                      chosen);
    }
    const QuantizedValue inner = quantized(reshape(chosen, {slots(), -1}));
    return giving({inner.codes, inner.scale});
  }

  test::Case last_stage(const Tensor& codes, const Tensor& scales) {
    const Value inner = dequantized({layer_.input(codes), layer_.input(scales)});
    Value sum = full_like(convert(x_, F32), 0);
    for (int64_t e = 0; e < sizes_.experts; ++e) {
      const Value rows = convert(times(inner, experts_.down, e), BF16);
      const Value terms = reshape(select(chooses(e), shares_, 0), {-1, 1}) * convert(rows, F32);
      sum = sum + reduce_sum(reshape(terms, {sizes_.tokens, sizes_.choices, -1}), {1});
    }
    return giving({convert(sum, BF16)});
  }

 private:
  static Value times(const Value& rows, const Value& weights, int64_t expert) {
    return dense(rows, expert_of(weights, expert), {.result_type = F32});
  }

  int64_t slots() const { return sizes_.tokens * sizes_.choices; }
  Value chooses(int64_t expert) const { return equal(indices_, static_cast<double>(expert)); }
  Value hidden(const Value& rows, int64_t expert) const {
    return silu(times(rows, experts_.gate, expert)) * times(rows, experts_.up, expert);
  }

  test::Case giving(const std::vector<Value>& results) {
    for (const Value& result : results) layer_.made.graph.output(result);
    return layer_.made;
  }

  Layer layer_;
  Sizes sizes_;
  bool is_fp8_;
  Value x_, indices_, shares_;
  ExpertWeights experts_;
};

constexpr std::array kLayerFormats{Format::Fp8Block, Format::Int4, Format::Bf16};

std::vector<Tensor> results_of(const test::Case& each) { return compile(each.graph, each.options).run(each.inputs); }
std::vector<Tensor> reference_of(const test::Case& each) { return evaluate(each.graph, each.inputs); }

void expect_dense_result(const Sizes& sizes, const Options& options, std::span<const Format> kinds = kLayerFormats) {
  for (const Format kind : kinds) {
    SCOPED_TRACE(format("{}, {} tokens, {}", name_of(kind), sizes.tokens, options.kernel));
    const test::Case routed = Routed(kind, sizes, options).fused();
    const Program program = compile(routed.graph, routed.options);
    const Tensor got = program.run(routed.inputs)[0];
    const Comparison comparison = compare(got, reference_of(Routed(kind, sizes).densely())[0]);
    EXPECT_TRUE(comparison.within(default_tolerance(BF16))) << to_string(comparison);
    EXPECT_TRUE(got == program.run(routed.inputs)[0]) << "a second run gave other bits";
  }
}

// How many FP8 codes differ, by how many steps, and in how many rows.
std::string differences(const Tensor& got, const Tensor& want) {
  const auto rank = [](std::byte code) {
    return static_cast<int>(code & std::byte{0x7f}) * (code > std::byte{0x7f} ? -1 : 1);
  };
  std::array<int64_t, 3> by_steps{};
  std::set<int64_t> rows;
  double widest = 0;
  for (int64_t i = 0; i < got.type().elements(); ++i) {
    const int steps = std::abs(rank(got.bytes()[i]) - rank(want.bytes()[i]));
    ++by_steps.at(std::min(steps, 2));
    if (steps > 0) rows.insert(i / got.type().shape[1]);
    if (steps > 1) widest = std::max(widest, std::abs(got.at(i) - want.at(i)));
  }
  return format("{} equal, {} one step off, {} further (by at most {} in 448), in {} of {} rows", by_steps[0],
                by_steps[1], by_steps[2], widest, rows.size(), got.type().shape[0]);
}

// A value on a rounding boundary may take either code, as bf16 tokens often do when a reciprocal replaces the division.
// That step of 6 to 12% moves the token's whole SwiGLU, and with it many inner codes. So each stage is held to the
// reference's result for the codes that it was really given.
void expect_exact_stages(const Sizes& sizes, const Options& options) {
  SCOPED_TRACE(format("{} tokens, {}", sizes.tokens, options.kernel));
  const auto layer = [&] { return Routed(Format::Fp8Block, sizes, options); };
  const std::vector<Tensor> got = results_of(layer().in_stages());
  const Tensor& result = got[4];
  const Tensor fused = results_of(layer().fused())[0];
  EXPECT_TRUE(fused == result) << "the layer is not its stages: " << to_string(compare(fused, result));

  const auto expect_stage = [&](const test::Case& stage, std::size_t first) {
    std::vector<test::Expected> expected = test::expected_results(stage.graph, stage.inputs, options.device);
    EXPECT_TRUE(test::matches(std::span(got).subspan(first, expected.size()), expected)) << "from result " << first;
    return std::move(expected[0].value);
  };
  const Tensor tokens = expect_stage(layer().tokens_stage(), 0);
  const Tensor inner = expect_stage(layer().inner_stage(got[0], got[1]), 2);
  const Comparison last = compare(result, expect_stage(layer().last_stage(got[2], got[3]), 4));
  EXPECT_TRUE(last.within(default_tolerance(BF16))) << to_string(last);

  const std::vector<Tensor> reference = reference_of(layer().in_stages());
  const Comparison whole = compare(result, reference[4]);
  EXPECT_LE(whole.relative_error, default_tolerance(BF16));
  std::cout << format(
      "{} tokens {}\n  token codes: {}\n  inner codes, given the tokens': {}\n  inner codes, end to end: {}\n"
      "  result, given the inner codes: {}\n  result, end to end: {}\n",
      sizes.tokens, options.kernel, differences(got[0], tokens), differences(got[2], inner),
      differences(got[2], reference[2]), to_string(last), to_string(whole));
}

TEST(Routing, IsAStableSort) {
  for (const Sizes& sizes : {Sizes{1, 1, 1}, {0, 2, 3}, {3, 8, 256}, {50, 3, 7}, {700, 3, 20}}) {
    expect_stable_sort(sizes, Device::Cpu);
  }
}

TEST(ExpertLayer, EqualsEveryExpertRunDensely) {
  for (const int64_t tokens : {1, 19}) expect_dense_result({tokens, 3, 5}, {.device = Device::Cpu});
}

TEST(ExpertLayer, EachFp8StageMatchesTheReference) { expect_exact_stages({19, 3, 5}, {.device = Device::Cpu}); }

TEST(ExpertLayer, JoinedExpertsEqualTheLayerMadeOfParts) {
  const Sizes sizes{7, 2, 3, 128, 128};
  const auto result = [&](bool by_parts) {
    Layer layer{{.options = {.device = Device::Cpu}}};
    const Value x = layer.input(Tensor::random({BF16, {7, 128}}, 1));
    const Value indices = layer.input(indices_of(sizes));
    const Value shares = layer.input(shares_of(indices_of(sizes), 3));
    const QuantizedValue gate_up{.codes = layer.input(Tensor::random({U4, {3, 256, 128}}, 2), true),
                                 .scale = layer.input(test::uniform({F32, {3, 256, 2}}, 3, 0.01, 0.02), true),
                                 .zero = layer.input(Tensor::random({U4, {3, 256, 2}}, 4), true)};
    const Value down = layer.weights(Format::Bf16, {3, 128, 128});
    const Value b1 = layer.input(Tensor::random({F32, {3, 256}}, 5));
    const Value b2 = layer.input(Tensor::random({F32, {3, 128}}, 6));
    if (by_parts) {
      const Routing routing = route(indices, 3);
      const Value both =
          grouped_dense(take(x, routing.tokens, 0), dequantize(gate_up.codes, gate_up.scale, *gate_up.zero),
                        routing.counts, {.bias = b1});
      const Value hidden = convert(glu(both, Activation::Gelu, {.interleaved = true}), BF16);
      layer.made.graph.output(combine(grouped_dense(hidden, down, routing.counts, {.bias = b2}), routing, shares));
      return reference_of(layer.made)[0];
    }
    const JoinedExperts experts{
        .gate_up = gate_up, .down = down, .interleaved = true, .gate_up_bias = b1, .down_bias = b2};
    layer.made.graph.output(expert_layer(x, indices, shares, experts, {.activation = Activation::Gelu}));
    return results_of(layer.made)[0];
  };
  const Comparison comparison = compare(result(false), result(true));
  EXPECT_TRUE(comparison.within(default_tolerance(BF16))) << to_string(comparison);
}

TEST(Routing, ScalesToManyTokens) {
  constexpr int64_t kSlots = 8192 * 8, kExperts = 256;
  Graph graph;
  const Routing routing = route(graph.parameter({S32, {8192, 8}}), kExperts);
  for (const Value& part : {routing.counts, routing.tokens, routing.rows}) graph.output(part);
  const Explanation explanation = explain(graph, {.target = "sm_90"});
  EXPECT_LE(explanation.workspace_bytes, 8 * kSlots * sizeof(std::int32_t));
}

TEST(ExpertLayer, BadShapesAreNamed) {
  Graph graph;
  const Value x = graph.parameter({BF16, {4, 8}});
  const Value indices = graph.parameter({S32, {4, 2}});
  const Value w = graph.parameter({BF16, {3, 6, 8}});
  EXPECT_THAT(test::error_of([&] { expert_layer(x, indices, indices, {w, w, w}); }), HasSubstr("and [G,8,I]"));
  EXPECT_THAT(test::error_of([&] { expert_layer(x, indices, x, {w, w, transpose(w)}); }),
              HasSubstr("the indices' shape [4,2]"));
  EXPECT_THAT(test::error_of([&] { expert_layer(x, indices, indices, {.gate_up = w, .down = w}); }),
              HasSubstr("must be [G,2I,8] and [G,8,I]"));
  EXPECT_THAT(test::error_of(
                  [&] { expert_layer(x, indices, indices, {w, w, transpose(w)}, {.quantize_to = E4M3, .scale = x}); }),
              HasSubstr("the scale is bf16[4,8], but must have one element"));
  EXPECT_THAT(test::error_of([&] { route(x, 3); }), HasSubstr("integers of shape [T,k]"));
  EXPECT_THAT(test::error_of([&] { route(indices, 0); }), HasSubstr("experts, not 0"));
}

#ifndef FUSEMM_CPU_ONLY
TEST(ExpertLayer, NearbyTokenCountsShareKernelsThatGatherWholeVectors) {
  const auto sources = [](int64_t tokens) {
    const test::Case made = Routed(Format::Bf16, {tokens, 2, 4}, {.target = "sm_90"}).fused();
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
  for (const Sizes& sizes : {Sizes{1, 1, 1},
                             {3, 8, 256},
                             {4, 8, 1024},
                             {11, 3, 1},
                             {64, 8, 1024},
                             {250, 8, 7},
                             {8192, 8, 256},
                             {30000, 5, 5000}})
    expect_stable_sort(sizes, Device::Cuda);
}

TEST(GpuExpertLayer, EqualsEveryExpertRunDensely) {
  SKIP_WITHOUT_GPU();
  expect_dense_result({3, 3, 5}, {.device = Device::Cuda});
  expect_dense_result({700, 3, 5}, {.device = Device::Cuda}, std::array{Format::Int4, Format::Bf16});
  expect_dense_result({19, 3, 5}, {.device = Device::Cuda, .kernel = "portable"});
}

TEST(GpuExpertLayer, EachFp8StageMatchesTheReference) {
  SKIP_WITHOUT_GPU();
  expect_exact_stages({700, 3, 5}, {.device = Device::Cuda});
  expect_exact_stages({700, 3, 5}, {.device = Device::Cuda, .kernel = "portable"});
}

}  // namespace
}  // namespace fusemm::experts_test
