#ifndef FUSEMM_CPU_ONLY

#include <gmock/gmock.h>

#include "fusemm/program.h"
#include "fusemm/quantized.h"
#include "support/integers.h"
#include "tests/support/gpu.h"
#include "tests/support/vendor.h"

namespace fusemm::test {
namespace {

using enum DType;
using ::testing::HasSubstr;
using ::testing::StartsWith;

const MatmulSpec kBf16;
const MatmulSpec kFp8{.a = E4M3, .b = E4M3};
const MatmulSpec kFastFp8{.a = E4M3, .b = E4M3, .precision = Precision::Fast};
constexpr int64_t kM = 48;
constexpr int64_t kN = 80;

Value input(Graph& graph, DType dtype, const Shape& shape = {}) {
  return convert(graph.parameter({dtype, shape}), F32);
}
Value scaled(Graph& graph, const Value& x) {
  const Value once = x * input(graph, F32);
  return once * input(graph, F32);
}
Value biased(Graph& graph, const Value& x, DType dtype = BF16) { return x + input(graph, dtype, {kN}); }
Value bf16(const Value& x) { return convert(x, BF16); }
Value e4m3(const Value& x) { return convert(clamp(x, -448, 448), E4M3); }

Value requantize(Graph& graph, const Value& x) {
  const Value activated = relu(biased(graph, scaled(graph, x)));
  graph.output(reduce_max(activated, {0, 1}));
  return e4m3(activated * input(graph, F32));
}

Value row_scaled(Graph& graph, const Value& x) {
  const Value by_row = x * input(graph, F32, {x.shape()[0], 1});
  return by_row * input(graph, F32, {kN});
}

struct Example {
  const char* name;
  MatmulSpec matmul;
  Epilogue epilogue;
  const char* expected;  ///< The end of the kernel's description, or a part of the refusal.
};

// clang-format off
const std::vector<Example> kAccepted{
    {"scalar scales", kFp8, [](Graph& g, Value x) { return bf16(scaled(g, x)); }, "->bf16 TN scales"},
    {"fast", kFastFp8, [](Graph& g, Value x) { return scaled(g, x); }, "->f32 TN fast scales"},
    {"mixed FP8", {.a = E5M2, .b = E4M3}, [](Graph&, Value x) { return convert(x / 8, F16); }, "->f16 TN"},
    {"batched FP8", {.a = E4M3, .b = E4M3, .a_batch = 3, .b_batch = 3},
     [](Graph& g, Value x) { return bf16(scaled(g, x)); }, "TN scales"},
    {"regrouped factors", kFp8,
     [](Graph& g, Value x) { return bf16(-(input(g, F32) * 3 * input(g, F32)) * (x / 7)); }, "TN scales"},
    {"rounded scale", kFp8, [](Graph& g, Value x) { return x * convert(bf16(input(g, F32)), F32); }, "TN scales"},
    {"row scales", kFp8, [](Graph& g, Value x) { return bf16(row_scaled(g, x)); }, "TN row_scales"},
    {"row scales and bias", kFp8, [](Graph& g, Value x) { return bf16(biased(g, row_scaled(g, x))); }, "row_scales bias"},
    {"row scales of one token", {.a = E4M3, .b = E4M3, .m = 1},
     [](Graph& g, Value x) { return bf16(row_scaled(g, x)); }, "TN row_scales"},
    {"column scale alone", kFp8, [](Graph& g, Value x) { return bf16(x * input(g, F32, {kN})); }, "TN row_scales"},
    {"requantize", kFastFp8, requantize, "->f8e4m3fn TN fast scales bias relu amax result_scale"},
    {"amax of magnitudes", kFp8,
     [](Graph& g, Value x) { g.output(amax(x)); return e4m3(x / 4); }, "TN amax result_scale"},
    {"spelled-out clamp", kFp8,
     [](Graph& g, Value x) { return convert(maximum(-448, minimum(relu(x) * input(g, F32), 448)), E4M3); },
     "relu result_scale"},
    {"ReLU as the lower clamp", kFp8, [](Graph&, Value x) { return convert(minimum(relu(x), 448), E4M3); }, "TN relu"},
    {"FP8 GELU", kFp8, [](Graph& g, Value x) { return bf16(gelu_tanh(biased(g, scaled(g, x)))); }, "scales bias gelu"},
    {"bias and ReLU", kFp8, [](Graph& g, Value x) { return relu(bf16(biased(g, x))); }, "->bf16 TN bias relu"},
    {"f32 bias", kBf16, [](Graph& g, Value x) { return biased(g, x, F32); }, "->f32 TN bias"},
    {"another GELU", kBf16,
     [](Graph&, Value x) { return bf16(0.5 * x + 0.5 * x * tanh(0.7978845608 * x * (1 + 0.044715 * x * x))); }, "gelu"},
    {"residual", kFp8,
     [](Graph& g, Value x) { return bf16(relu(biased(g, (x - input(g, BF16, {kM, kN})) * 2))); }, "residual bias relu"},
    {"column-major result", {.result_layout = {.strides = {1, kM}}},
     [](Graph& g, Value x) { return bf16(x + input(g, BF16, {kM, 1})); }, "TN bias"},
    {"padded rows", {.a_layout = {.strides = {136, 1}}, .result_layout = {.strides = {96, 1}}}, {}, "->f32 TN"},
    {"barely aligned", {.a_layout = {.strides = {129, 1}, .alignment = 2}}, {}, "->f32 TN"},
    {"one column", {.n = 1}, {}, "->f32 TN"},
    {"tf32", {.a = F32, .b = F32}, {}, "f32*f32->f32 TN tf32"},
    {"true f32", {.a = F32, .b = F32, .precision = Precision::Highest}, {}, "f32*f32->f32 TN"},
    {"int8 with odd rows", {.a = S8, .b = S8, .sum = S32, .m = 24, .n = 17, .k = 12, .a_batch = 17, .b_batch = 17}, {},
     "s8*s8->s32 TN"},
};

/// These take a map step first.
const std::vector<Example> kHoisted{
    {"division", kFp8, [](Graph& g, Value x) { return bf16(x / input(g, F32)); }, "TN scales"},
    {"16-bit scale", kFp8, [](Graph& g, Value x) { return x * input(g, BF16); }, "TN scales"},
    {"three scales", kFp8, [](Graph& g, Value x) { return scaled(g, x) * input(g, F32); }, "TN scales"},
    {"one scale used both ways", kFp8, [](Graph& g, Value x) {
       const Value scale = input(g, F16);
       return e4m3(biased(g, x * scale) / scale);
     }, "TN scales bias result_scale"},
    {"divided requantization", kFastFp8, [](Graph& g, Value x) {
       const Value activated = relu(biased(g, x / (input(g, F32) * input(g, BF16))));
       g.output(amax(activated));
       return e4m3(activated / convert(bf16(input(g, F32)), F32));
     }, "fast scales bias relu amax result_scale"},
};

const MatmulSpec kRagged{.k = 341, .a_layout = {.strides = {384, 1}}};

/// Each with a part of the reason.
const std::vector<Example> kLeftToAMap{
    {"ReLU in f32", {.a = F32, .b = F32, .m = 300, .n = 1001, .k = 1001}, [](Graph&, Value x) { return relu(x); }, "drops NaN"},
    {"ReLU in bf16", kBf16, [](Graph& g, Value x) { return relu(bf16(biased(g, x))); }, "drops NaN"},
    {"scaled integers", {.a = S8, .b = S8, .sum = S32, .m = 9, .n = 358, .k = 512},
     [](Graph&, Value x) { return convert(x, F32) * 1e-5; }, "rounds the parts"},
    {"bias on ragged rows", kRagged, [](Graph& g, Value x) { return bf16(biased(g, x)); }, "round the sum before"},
    {"GELU on ragged rows", kRagged, [](Graph&, Value x) { return bf16(gelu_tanh(x)); }, "round the sum before"},
    {"GELU after a residual", kBf16,
     [](Graph& g, Value x) { return bf16(gelu_tanh(x + input(g, BF16, {kM, kN}))); }, "round the sum before"},
    {"GELU in f32", kBf16, [](Graph&, Value x) { return gelu_tanh(x); }, "GELU as exact"},
};

const std::vector<Example> kRefused{
    {"division by a vector", kFp8, [](Graph& g, Value x) { return x / input(g, F32, {kN}); }, "pass the reciprocal"},
    {"16-bit row scales", kFp8, [](Graph& g, Value x) { return x * input(g, BF16, {kN}); }, "scales as f32, not bf16"},
    {"ReLU of a coarser type", kBf16, [](Graph&, Value x) { return convert(relu(bf16(x)), F32); }, "computes in bf16"},
    {"scalar beside a vector", kFp8,
     [](Graph& g, Value x) { return x * input(g, F32) * input(g, F32, {kN}); }, "no mixture"},
    {"scale of unknown sign after ReLU", kFp8, [](Graph& g, Value x) { return relu(x) * input(g, F32); }, "'maximum'"},
    {"scale after the bias", kFp8, [](Graph& g, Value x) { return biased(g, x) * input(g, F32); }, "product of tensors"},
    {"constant after the bias", kBf16, [](Graph& g, Value x) { return bf16(biased(g, x) * 2); }, "unscaled vector"},
    {"bias along the wrong axis", {.m = kN},
     [](Graph& g, Value x) { return bf16(x + input(g, BF16, {kN, 1})); }, "contiguous axis"},
    {"f32 bias", kFp8, [](Graph& g, Value x) { return bf16(biased(g, x, F32)); }, "make it bf16"},
    {"no clamp", kFp8, [](Graph&, Value x) { return convert(x, E4M3); }, "must clamp"},
    {"half a clamp", kFp8,
     [](Graph& g, Value x) { return convert(minimum(relu(x) * input(g, F32), 448), E4M3); }, "must clamp"},
    {"narrower clamp", kFp8, [](Graph&, Value x) { return convert(clamp(x, -240, 240), E4M3); }, "'clamp'"},
    {"amax after the scale", kFp8,
     [](Graph& g, Value x) { g.output(amax(relu(x) * 2)); return e4m3(x); }, "maximum after the activation"},
    {"signed maximum", kFp8, [](Graph& g, Value x) { g.output(reduce_max(x, {0, 1})); return e4m3(x); }, "absolute"},
    {"amax per row", kFp8, [](Graph& g, Value x) { g.output(amax(x, {1})); return e4m3(x); }, "whole result"},
    {"amax of a wide result", kFp8, [](Graph& g, Value x) { g.output(amax(x)); return bf16(x); }, "FP8 result"},
    {"two results", kBf16, [](Graph& g, Value x) { g.output(x); return relu(x); }, "2 results"},
    {"square", kBf16, [](Graph&, Value x) { return x * x; }, "2 times"},
    {"exact GELU", kBf16, [](Graph&, Value x) { return gelu(x); }, "no place"},
    {"nearly GELU", kBf16,
     [](Graph&, Value x) { return bf16(0.5 * x * (1 + tanh(0.7978845608 * (x + 0.05 * x * x * x)))); }, "'tanh'"},
    {"rounding on the way", kFp8, [](Graph&, Value x) { return convert(e4m3(x), F32) * 2; }, "computes in f8e4m3fn"},
    {"e5m2 twice", {.a = E5M2, .b = E5M2}, {}, "no matmul of f8e5m2 and f8e5m2"},
    {"int4", {.b = S4}, {}, "no matmul of bf16 and s4"},
    {"FP8 with odd rows", {.a = E4M3, .b = E4M3, .n = 81}, {}, "16 bytes"},
    {"int8 with an odd K", {.a = S8, .b = S8, .sum = S32, .m = 24, .n = 12, .k = 17, .a_batch = 3, .b_batch = 3}, {},
     "aligned to 4 bytes"},
    {"int8 with ReLU", {.a = S8, .b = S8, .sum = S32}, [](Graph&, Value x) { return maximum(x, 0); }, "bare s32 sum"},
    {"empty sum", {.k = 0}, {}, "empty"},
};
// clang-format on

/// Every type pair, transposition and batch broadcast, at sizes as odd as cuBLASLt's rules admit.
std::vector<MatmulSpec> dense_matmuls() {
  std::vector<MatmulSpec> matmuls;
  const std::vector<std::pair<DType, DType>> pairs{{F32, F32}, {F64, F64},  {F16, F16}, {BF16, BF16},
                                                   {F16, F32}, {BF16, F32}, {S8, S32},  {S8, F32}};
  for (const auto& [operand, sum] : pairs) {
    for (const int order : {0, 1, 2, 3}) {
      for (const auto& [a_batch, b_batch] : {std::pair{1, 1}, {3, 3}, {1, 3}, {3, 1}}) {
        MatmulSpec matmul{.a = operand,
                          .b = operand,
                          .sum = sum,
                          .m = 17,
                          .n = 35,
                          .k = 51,
                          .a_batch = a_batch,
                          .b_batch = b_batch,
                          .transpose_a = order / 2 == 1,
                          .transpose_b = order % 2 == 1};
        if (operand == S8) std::tie(matmul.m, matmul.n, matmul.k) = std::tuple{20, 36, 52};
        matmuls.push_back(matmul);
      }
    }
  }
  return matmuls;
}

/// An FP8 layer with 1x128 scales for its tokens.
struct BlockLayer {
  int64_t m = 48, n = 256, k = 512;
  int64_t group_rows = 128;
  DType scale_type = F32;
  bool suits_layout = true;  ///< Whether 1x128 scales have K outermost.
  bool has_bias = false;
  Activation activation = Activation::None;

  Graph graph() const {
    Graph graph;
    const auto scale = [&](int64_t rows, int64_t block_rows) {
      const Layout layout = suits_layout && block_rows == 1 ? Layout{.strides = {1, rows}} : Layout{};
      return graph.parameter({scale_type, {ceil_div(rows, block_rows), ceil_div(k, 128)}}, layout);
    };
    const QuantizedValue x{graph.parameter({E4M3, {m, k}}), scale(m, 1), {1, 128}};
    const QuantizedWeights weights{.codes = graph.parameter({E4M3, {n, k}}),
                                   .scale = scale(n, group_rows),
                                   .group_size = 128,
                                   .group_rows = group_rows};
    LinearOptions options{.activation = activation};
    if (has_bias) options.bias = graph.parameter({BF16, {n}});
    graph.output(linear(x, weights, options));
    return graph;
  }
};

/// Each with the number of steps that it takes when cuBLASLt is forced.
const std::vector<std::pair<BlockLayer, int>> kBlockLayers{
    {{}, 1},
    {{.group_rows = 1}, 1},
    {{.m = 132, .n = 208, .k = 464, .has_bias = true}, 1},
    {{.m = 4, .n = 128, .k = 384}, 2},
    {{.scale_type = BF16, .suits_layout = false}, 3},
};

std::string offer_of(const Example& example) {
  return test::offer_of("cublaslt", graph_of(example.matmul, example.epilogue));
}

TEST(CublasLt, MatchesItsMenuHoweverItIsSpelled) {
  for (const Example& example : kAccepted) {
    EXPECT_THAT(offer_of(example), ::testing::EndsWith(std::string(example.expected) + " heuristic=0")) << example.name;
  }
}

TEST(CublasLt, GetsItsScalesComputedWhenItIsForced) {
  for (const Example& example : kHoisted) {
    const Graph graph = graph_of(example.matmul, example.epilogue);
    const Explanation forced = explain(graph, {.target = "sm_90", .backend = "cublaslt", .use_tuning_records = false});
    ASSERT_EQ(forced.steps.size(), 2) << example.name;
    EXPECT_THAT(forced.steps[1].kernel, HasSubstr(example.expected)) << example.name;
    EXPECT_EQ(explain(graph, {.target = "sm_90", .use_tuning_records = false}).steps.size(), 1) << example.name;
  }
}

TEST(CublasLt, RefusesTheRestWithAReason) {
  for (const Example& example : kRefused) EXPECT_THAT(offer_of(example), HasSubstr(example.expected)) << example.name;
}

TEST(CublasLt, TakesBlockScalesAndGetsThemCopiedIfNeedBe) {
  for (const auto& [layer, steps] : kBlockLayers) {
    const Explanation forced = explain(layer.graph(), {.target = "sm_90", .backend = "cublaslt"});
    EXPECT_EQ(forced.steps.size(), steps) << forced.text();
    EXPECT_THAT(forced.steps.back().kernel, HasSubstr("->bf16 TN block_scales"));
  }
}

TEST(CublasLt, SaysWhichBlockScalesItCannotTake) {
  EXPECT_THAT(test::offer_of("cublaslt", BlockLayer{.m = 3}.graph()), HasSubstr("multiples of 4"));
  EXPECT_THAT(test::offer_of("cublaslt", BlockLayer{.activation = Activation::Relu}.graph()),
              HasSubstr("no activation"));
  EXPECT_THAT(test::offer_of("cublaslt", BlockLayer{}.graph(), "sm_89"), HasSubstr("only on sm_90"));
  EXPECT_THAT(explain(BlockLayer{.suits_layout = false}.graph(), {.target = "sm_90"}).json(),
              HasSubstr("as [K/128,rows]"));
}

TEST(CublasLt, TakesEveryDenseMatmul) {
  for (const MatmulSpec& matmul : dense_matmuls()) {
    const auto steps = explain(graph_of(matmul), {.target = "sm_90", .backend = "cublaslt"}).steps;
    EXPECT_THAT(steps.back().kernel, StartsWith("cublasLtMatmul")) << matmul.name();
    // For an s32 result, an operand that is not contiguous along K is transposed first.
    EXPECT_EQ(steps.size(), 1 + (matmul.sum == S32 ? matmul.transpose_a + !matmul.transpose_b : 0)) << matmul.name();
  }
}

TEST(CublasLt, TakesDenseLayers) {
  for (const Activation activation : {Activation::None, Activation::GeluTanh}) {
    Graph graph;
    const Value x = graph.parameter({F16, {2, 7, 64}});
    const Value weight = graph.parameter({F16, {kN, 64}});
    graph.output(dense(x, weight, {.bias = graph.parameter({F16, {kN}}), .activation = activation}));
    EXPECT_THAT(test::offer_of("cublaslt", graph), HasSubstr("f16*f16->f16 TN bias"));
  }
}

TEST(CublasLt, KnowsWhichGpusHaveFp8AndRowScales) {
  const Graph graph = graph_of(kFp8, row_scaled);
  EXPECT_THAT(test::offer_of("cublaslt", graph, "sm_80"), HasSubstr("sm_89 or later"));
  EXPECT_THAT(test::offer_of("cublaslt", graph, "sm_89"), HasSubstr("only on sm_90"));
}

TEST(CublasLt, TakesDequantizedOperandsAsJaxWritesThem) {
  const Graph graph = Graph::parse(R"(
    HloModule m
    ENTRY main {
      x = f8e4m3fn[16,64] parameter(0)
      w = f8e4m3fn[32,64] parameter(1)
      sx = f32[] parameter(2)
      b = bf16[32] parameter(3)
      xw = f32[16,64] convert(x)
      ww = f32[32,64] convert(w)
      scale = f32[16,64] broadcast(sx), dimensions={}
      scaled = f32[16,64] multiply(scale, xw)
      matmul = bf16[16,32] dot(scaled, ww), lhs_contracting_dims={1}, rhs_contracting_dims={1}
      bias = bf16[16,32] broadcast(b), dimensions={1}
      ROOT sum = bf16[16,32] add(bias, matmul)
    })");
  EXPECT_THAT(test::offer_of("cublaslt", graph), HasSubstr("->bf16 TN fast scales bias"));
}

TEST(CublasLt, LeavesToAMapTheEpiloguesThatItWouldGetWrong) {
  for (const Example& example : kLeftToAMap) {
    SCOPED_TRACE(example.name);
    expect_epilogue_left_to_a_map("cublaslt", graph_of(example.matmul, example.epilogue), example.expected);
  }
  const Epilogue bias = [](Graph& g, const Value& x) { return biased(g, x, F32); };
  EXPECT_THAT(test::offer_of("cublaslt", graph_of(kRagged, bias)), HasSubstr("->f32 TN bias"));
}

TEST(CublasLt, LosesOnItsEstimateWhereItsTilesDoNotFillTheGpu) {
  for (const int64_t m : {100, 385, 513, 700}) {
    const Graph graph = graph_of({.sum = BF16, .m = m, .n = 2304, .k = 9216});
    const Explanation::Step chosen = explain(graph, {.target = "sm_90", .use_tuning_records = false}).steps.at(0);
    const Explanation::Step forced = explain(graph, {.target = "sm_90", .backend = "cublaslt"}).steps.at(0);
    EXPECT_EQ(chosen.backend, "native") << m;
    EXPECT_LT(chosen.estimated_us, forced.estimated_us) << m;
  }
}

TEST(GpuCublasLt, RunsItsMenu) {
  SKIP_WITHOUT_GPU();
  if (!cuda::current_target().is_hopper()) GTEST_SKIP() << "the menu is Hopper's";
  std::vector<Case> cases;
  for (const auto& examples : {kAccepted, kHoisted, kLeftToAMap}) {
    for (const Example& example : examples) {
      cases.push_back(forced_case("cublaslt", example.name, graph_of(example.matmul, example.epilogue)));
      if (example.matmul.a != S8) cases.push_back(with_nan(cases.back()));
    }
  }
  expect_all_match_reference(cases);
}

TEST(GpuCublasLt, ItsReluPassesNanOnForFp8OfAnySize) {
  SKIP_WITHOUT_GPU();
  if (cuda::current_target().capability < 89) GTEST_SKIP() << "no FP8";
  const Epilogue wide = [](Graph&, const Value& x) { return bf16(relu(x)); };
  std::vector<Case> cases;
  for (const auto& [m, k] : {std::pair{1, 16}, {8, 16384}, {64, 4096}, {300, 1008}, {300, 32768}, {5000, 128}}) {
    for (const Precision precision : {Precision::Fast, Precision::Precise}) {
      const MatmulSpec matmul{.a = E4M3, .b = E4M3, .m = m, .k = k, .precision = precision};
      for (const Epilogue& epilogue : {wide, Epilogue(requantize)})
        cases.push_back(with_nan(forced_case("cublaslt", matmul.name(), graph_of(matmul, epilogue))));
    }
  }
  expect_all_match_reference(cases);
}

TEST(GpuCublasLt, RunsBlockScales) {
  SKIP_WITHOUT_GPU();
  if (!cuda::current_target().is_hopper()) GTEST_SKIP() << "blocks of 128 are Hopper's";
  std::vector<Case> cases;
  for (const auto& [layer, steps] : kBlockLayers) {
    cases.push_back(forced_case("cublaslt", "layer " + std::to_string(cases.size()), layer.graph()));
  }
  expect_all_match_reference(cases);
}

TEST(GpuCublasLt, RunsEveryDenseMatmul) {
  SKIP_WITHOUT_GPU();
  std::vector<Case> cases;
  for (const MatmulSpec& matmul : dense_matmuls())
    cases.push_back(forced_case("cublaslt", matmul.name(), graph_of(matmul)));
  cases.push_back(forced_case("cublaslt", "a sum long enough to split", graph_of({.m = 8, .n = 64, .k = 16384})));
  expect_all_match_reference(cases);
}

TEST(GpuCublasLt, RunsInAGraphAndOnAnyThread) {
  SKIP_WITHOUT_GPU();
  if (cuda::current_target().capability < 89) GTEST_SKIP() << "no FP8";
  expect_runs_anywhere("cublaslt", graph_of(kFastFp8, requantize));
}

}  // namespace
}  // namespace fusemm::test

#endif
