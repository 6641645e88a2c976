#if !defined(FUSEMM_CPU_ONLY) && !defined(FUSEMM_NO_CUDNN)

#include <gmock/gmock.h>

#include <algorithm>
#include <cctype>

#include "backends/cudnn/descriptor.h"
#include "backends/cudnn/launch.h"
#include "compiler/fusion_options.h"
#include "cuda/library.h"
#include "fusemm/explain.h"
#include "ir/public.h"
#include "passes/fuse.h"
#include "passes/simplify/simplify.h"
#include "tests/support/gpu.h"
#include "tests/support/vendor.h"

namespace fusemm::test {
namespace {

using enum DType;
using ::testing::HasSubstr;

const MatmulSpec kBf16;
const MatmulSpec kFp8{.a = E4M3, .b = E4M3};
constexpr int64_t kM = 48;
constexpr int64_t kN = 80;

Value input(Graph& graph, DType dtype, const Shape& shape = {}) {
  return convert(graph.parameter({dtype, shape}), F32);
}
Value e4m3(const Value& x) { return convert(clamp(x, -448, 448), E4M3); }

Value requantize(Graph& graph, const Value& x) {
  graph.output(amax(x));
  return e4m3(x / input(graph, F32));
}

/// A matmul with a weight of `codes` on one side, which `decode` turns into values.
Graph quantized(DType codes, bool is_left, const std::function<Value(Graph&, const Value&)>& decode) {
  Graph graph;
  const Value weight = decode(graph, graph.parameter({codes, {kN, 256}}));
  const Value x = graph.parameter({weight.dtype(), {kM, 256}});
  graph.output(is_left ? dense(weight, x) : dense(x, weight));
  return graph;
}

Graph grouped(DType dtype, bool is_left, int64_t groups, DType codes = S4) {
  return quantized(codes, is_left,
                   [&](Graph& g, const Value& w) { return dequantize(w, g.parameter({dtype, {kN, groups}})); });
}

Graph with_zero_points(int64_t groups) {
  return quantized(U4, false, [&](Graph& g, const Value& w) {
    const Value scale = g.parameter({BF16, {kN, groups}});
    return dequantize(w, scale, g.parameter({BF16, {kN, groups}}));
  });
}

constexpr const char* kBatchedInt4 = R"(
  HloModule m
  ENTRY main {
    a = s4[4,64,128] parameter(0)
    wide = bf16[4,64,128] convert(a)
    b = bf16[4,128,96] parameter(1)
    ROOT matmul = bf16[4,64,96] dot(wide, b), lhs_batch_dims={0}, lhs_contracting_dims={2},
                                               rhs_batch_dims={0}, rhs_contracting_dims={1}
  })";

struct Example {
  std::string name;
  Graph graph;
  std::string expected;  ///< A part of the nodes' names, or of the refusal.

  friend std::ostream& operator<<(std::ostream& out, const Example& example) { return out << example.name; }
};

std::vector<Example> accepted() {
  // clang-format off
  std::vector<Example> examples{
      {"batched int4 on the left", Graph::parse(kBatchedInt4), "convert matmul"},
      {"int4 on the right", graph_of({.a = F16, .b = S4, .sum = F16}), "convert matmul"},
      {"f16 groups on the left", grouped(F16, true, 2), "dequantize matmul"},
      {"bf16 groups on the right", grouped(BF16, false, 4), "dequantize matmul"},
      {"int4 scaled per row", grouped(BF16, false, 1), "convert matmul multiply"},
      {"groups of 32", grouped(F16, false, 8), "dequantize matmul"},
      {"int8 groups", grouped(BF16, false, 2, S8), "dequantize matmul"},
      {"transposed scales", quantized(S4, false, [](Graph& g, const Value& w) {
         return dequantize(w, transpose(g.parameter({F16, {2, kN}})));
       }), "dequantize matmul"},
      {"int8 weight", graph_of({.b = S8}), "convert matmul"},
      {"uint8 weight", graph_of({.b = U8, .transpose_b = false}), "convert matmul"},
      {"FP8 weight", graph_of({.b = E4M3}), "convert matmul"},
      {"int4 with odd sizes", graph_of({.b = S4, .m = 17, .n = 35, .k = 96}), "convert matmul"},
      {"plain", graph_of(kBf16), "matmul"},
      {"vectors with odd sizes", graph_of({.m = 17, .n = 35, .a_batch = 3}, [](Graph& g, Value x) {
         const Value scaled = x * input(g, F32, {17, 1});
         return scaled + input(g, BF16, {35});
       }), "multiply add"},
      {"fast FP8", graph_of({.a = E5M2, .b = E4M3, .precision = Precision::Fast}), "fast_matmul"},
      {"scaled int8", graph_of({.a = S8, .b = S8}, [](Graph& g, Value x) { return x * input(g, F32, {kM, 1}); }),
       "matmul convert multiply"},
      {"SiLU and two results", graph_of(kBf16, [](Graph& g, Value x) {
         g.output(convert(x, BF16));
         return silu(x) + input(g, BF16, {kM, kN});
       }), "logistic multiply add convert"},
      {"broadcasts first, and select", graph_of(kBf16, [](Graph& g, Value x) {
         return select(x > 0, input(g, BF16, {kN}) - x, 2 / (1 - x));
       }), "select"},
      {"maximum of two", graph_of(kBf16, [](Graph& g, Value x) { return maximum(input(g, BF16, {kN}), x); }), "maximum"},
      {"clamped to FP8", graph_of(kFp8, [](Graph&, Value x) { return e4m3(relu(x)); }), "minimum"},
      {"column-major result", graph_of({.result_layout = {.strides = {1, kM}}},
                                       [](Graph& g, Value x) { return x + input(g, BF16, {kN}); }), "matmul add"},
      {"one token", graph_of({.m = 1}, [](Graph& g, Value x) { return relu(x + input(g, BF16, {kN})); }), "add maximum"},
  };
  // clang-format on
  // Every plan is a compilation, so each type pair takes only two of the transpositions and batch broadcasts.
  const std::vector<std::pair<DType, DType>> pairs{{F32, F32}, {F16, F16},  {BF16, BF16},
                                                   {F16, F32}, {BF16, F32}, {S8, S32}};
  for (int i = 0; i < 2 * pairs.size(); ++i) {
    const auto [operand, sum] = pairs[i / 2];
    const MatmulSpec matmul{.a = operand,
                            .b = operand,
                            .sum = sum,
                            .m = 17,
                            .n = 35,
                            .k = 51,
                            .a_batch = i % 3 == 0 ? 1 : 3,
                            .b_batch = i % 3 == 1 ? 1 : 3,
                            .transpose_a = i % 4 >= 2,
                            .transpose_b = i % 2 == 1};
    examples.push_back({matmul.name(), graph_of(matmul), "matmul"});
  }
  return examples;
}

cudnn::Graph translate(const Graph& graph) {
  const plan::Target target = plan::target_named("sm_90");
  const plan::Plan plan = passes::fuse(passes::simplify(ir_of(graph)), compiler::fusion_options(target, {}));
  EXPECT_EQ(plan.steps.size(), 1);
  return cudnn::make_graph({plan.steps.back(), plan.buffers, target});
}

TEST(Cudnn, TranslatesProloguesAndEpilogues) {
  for (const auto& [name, graph, expected] : accepted())
    EXPECT_THAT(describe(translate(graph)), HasSubstr(expected)) << name;
}

TEST(Cudnn, PutsTheRightOperandDepthFirst) {
  const cudnn::Graph graph = translate(grouped(BF16, false, 4));
  const cudnn::Node& dequantize = graph.nodes.at(0);
  EXPECT_THAT(dequantize.block, ::testing::ElementsAre(64, 1));
  EXPECT_EQ(graph.tensors[dequantize.inputs[0]].extent, (plan::Point{1, 256, kN}));
  EXPECT_EQ(graph.tensors[dequantize.inputs[0]].strides, (plan::Point{256 * kN, 1, 256}));
  EXPECT_EQ(graph.tensors[dequantize.inputs[1]].extent, (plan::Point{1, 4, kN}));
}

TEST(Cudnn, RefusesWhatItWouldComputeDifferently) {
  // clang-format off
  const std::vector<Example> refused{
      {"highest", graph_of({.a = F32, .b = F32, .precision = Precision::Highest}), "tf32"},
      {"f64", graph_of({.a = F64, .b = F64, .sum = F64}), "no f64"},
      {"int4 as [K,N]", graph_of({.b = S4, .transpose_b = false}), "contiguous along K"},
      {"zero points per group", with_zero_points(2), "no zero point"},
      {"zero points per row", with_zero_points(1), "no zero point"},
      {"u4", graph_of({.b = U4}), "no u4"},
      {"FP4", graph_of({.b = E2M1}), "as f4e2m1fn"},
      {"an E8M0 input", graph_of(kBf16, [](Graph& g, Value x) { return x * input(g, E8M0, {kN}); }), "as f8e8m0fnu"},
      {"a u16 input", graph_of(kBf16, [](Graph& g, Value x) { return x + input(g, U16, {kN}); }), "as u16"},
      {"groups of 16", grouped(BF16, false, 16), "whole groups"},
      {"u8 at K = 2", graph_of({.a = F32, .b = U8, .m = 3, .n = 12, .k = 2}), "a multiple of 16 long"},
      {"FP8 at K = 2", graph_of({.a = E4M3, .b = F32, .m = 1, .n = 2, .k = 2}), "a multiple of 16 long"},
      {"int8 in padded rows", graph_of({.a = S8, .k = 590, .a_layout = {.strides = {592, 1}}}), "a multiple of 16 long"},
      {"int8 as [K,N] with an odd N", graph_of({.b = S8, .n = 35, .transpose_b = false}), "rows of the right operand"},
      {"unaligned int8", graph_of({.a = S8, .a_layout = {.strides = {130, 1}}}), "aligned to 16 bytes"},
      {"int8 after a transposed operand", graph_of({.b = S8, .transpose_a = true}), "A contiguous along K"},
      {"no clamp", graph_of(kFp8, [](Graph&, Value x) { return convert(x, E4M3); }), "must clamp"},
      {"truncation", graph_of(kBf16, [](Graph&, Value x) { return convert(x, S8); }), "convert f32 to s8"},
      {"unknown operation", graph_of(kBf16, [](Graph&, Value x) { return cbrt(x); }), "'cbrt'"},
      {"indices", graph_of(kBf16, [](Graph& g, Value x) { return x + g.iota(x.type(), 0); }), "indices"},
      {"two orders", graph_of(kBf16, [](Graph& g, Value x) { return x + transpose(input(g, F32, {kN, kM})); }), "order"},
  };
  // clang-format on
  for (const auto& [name, graph, expected] : refused)
    EXPECT_THAT(offer_of("cudnn", graph), HasSubstr(expected)) << name;
}

TEST(Cudnn, OffersOnlyWhereTheLibraryIs) {
  const std::string expected =
      cuda::failure_of(cudnn::check_available).value_or("cudnn_graph convert matmul heuristic=0");
  EXPECT_THAT(offer_of("cudnn", Graph::parse(kBatchedInt4)), HasSubstr(expected));
}

TEST(Cudnn, LeavesToAMapAFunctionWhoseResultIsF32) {
  if (const auto reason = cuda::failure_of(cudnn::check_available)) GTEST_SKIP() << *reason;
  expect_epilogue_left_to_a_map("cudnn", graph_of(kBf16, [](Graph&, const Value& x) { return tanh(x) + 1; }),
                                "less exact");
  const Epilogue narrow = [](Graph& g, const Value& x) {
    g.output(x);
    return convert(gelu_tanh(x), F16);
  };
  EXPECT_THAT(offer_of("cudnn", graph_of(kBf16, narrow)), ::testing::StartsWith("cudnn_graph"));
}

TEST(Cudnn, LeavesReductionsToAMap) {
  if (const auto reason = cuda::failure_of(cudnn::check_available)) GTEST_SKIP() << *reason;
  expect_epilogue_left_to_a_map("cudnn", graph_of(kFp8, requantize), "keeps NaN");
  expect_epilogue_left_to_a_map("cudnn", graph_of(kBf16, [](Graph&, const Value& x) { return amax(x, {1}); }),
                                "keeps NaN");
}

#ifdef FUSEMM_HAS_CUDNN
TEST(Cudnn, TheLibraryAcceptsEveryOperationsDescriptor) {
  if (const auto reason = cuda::failure_of(cudnn::check_available)) GTEST_SKIP() << *reason;
  for (const Example& example : accepted()) {
    EXPECT_EQ(cuda::failure_of([&] { describe_operations(translate(example.graph)); }), std::nullopt) << example.name;
  }
}
#endif

class GpuCudnn : public ::testing::Test {
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    if (const auto reason = cuda::failure_of(cudnn::check_available)) GTEST_SKIP() << *reason;
    if (cuda::current_target().capability < 90) GTEST_SKIP() << "cuDNN's mixed types need Hopper or later";
  }
};

// A fault spoils the rest of its process, so each example is a test that --gtest_filter can run alone.
class GpuCudnnExample : public GpuCudnn, public ::testing::WithParamInterface<Example> {};

TEST_P(GpuCudnnExample, MatchesTheReference) {
  std::vector cases{forced_case("cudnn", GetParam().name, GetParam().graph)};
  if (ir::is_float(GetParam().graph.parameter_types().at(0).dtype)) cases.push_back(with_nan(cases[0]));
  expect_all_match_reference(cases);
}

std::string test_name(const ::testing::TestParamInfo<Example>& info) {
  std::string name = info.param.name;
  std::ranges::replace_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(, GpuCudnnExample, ::testing::ValuesIn(accepted()), test_name);

TEST_F(GpuCudnn, AnAmaxKeepsNan) {
  expect_all_match_reference({with_nan(forced_case("cudnn", "requantize", graph_of(kFp8, requantize)))});
}

TEST_F(GpuCudnn, RunsInAGraphAndOnAnyThread) { expect_runs_anywhere("cudnn", graph_of(kFp8, requantize)); }

}  // namespace
}  // namespace fusemm::test

#endif
