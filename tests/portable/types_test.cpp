// Every row of the type table in every place of a matmul, so that a new type is tested once it is listed.
#include <gmock/gmock.h>

#include "fusemm/fusemm.h"
#include "ir/dtype.h"
#include "support/text.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"

namespace fusemm::test {
namespace {

using enum DType;

constexpr int64_t kM = 19, kN = 80, kK = 320;

void add_places_of(DType dtype, std::vector<Case>& cases) {
  const auto add = [&](std::string_view place, const auto& formula, std::vector<int> constants = {}) {
    Graph graph;
    graph.output(formula(graph));
    cases.push_back({format("{} as {}", name_of(dtype), place), graph, {.constants = std::move(constants)}});
  };
  const auto tokens = [](Graph& graph) { return graph.parameter({BF16, {kM, kK}}); };
  add("both operands", [&](Graph& graph) {
    const Value a = graph.parameter({dtype, {kM, kK}});
    return matmul(a, graph.parameter({dtype, {kK, kN}}), {.result_type = ir::is_float(dtype) ? F32 : S32});
  });
  add("a weight",
      [&](Graph& graph) {
        const Value x = tokens(graph);
        return dense(x, convert(graph.parameter({dtype, {kN, kK}}), BF16), {.result_type = F32});
      },
      {1});
  add("a bias and a result", [&](Graph& graph) {
    const Value x = graph.parameter({S8, {kM, kK}});
    const Value y = dense(x, graph.parameter({S8, {kN, kK}}));
    return convert(y / 1024 + convert(graph.parameter({dtype, {kN}}), S32), dtype);
  });
  add(ir::is_float(dtype) ? "a scale" : "a zero point",
      [&](Graph& graph) {
        const Value x = tokens(graph);
        const Value codes = graph.parameter({U4, {kN, kK}});
        const Value factor = graph.parameter({dtype, {kN, kK / 64}});
        const Value weight = ir::is_float(dtype) ? dequantize(codes, factor, {.result_type = BF16})
                                                 : dequantize(codes, graph.scalar(BF16, 0.5), factor);
        return dense(x, weight, {.result_type = F32});
      },
      {1, 2});
}

/// These operands have more bits than tf32.
Case wide_integers(DType dtype) {
  Graph graph;
  const auto operand = [&](const Shape& shape) { return graph.parameter({dtype, shape}) * graph.scalar(dtype, 251); };
  const Value a = operand({kM, 8});
  graph.output(matmul(a, operand({8, kN}), {.result_type = F32}));
  return {format("{} in a float sum", name_of(dtype)), graph};
}

/// Two codes to a byte, as checkpoints hold them.
Case fp4_layer(std::string name, DType scale_type, int64_t group) {
  Graph graph;
  const Value x = graph.parameter({BF16, {kM, kK}});
  const Value codes = reshape(bitcast(graph.parameter({U8, {kN, kK / 2}}), E2M1), {kN, kK});
  const Value scale = graph.parameter({scale_type, {kN, kK / group}});
  graph.output(dense(x, dequantize(codes, scale)));
  return {std::move(name), graph, {.constants = {1, 2}}};
}

std::vector<Case> cases_for(Device device, const std::string& kernel) {
  std::vector<Case> cases{fp4_layer("MXFP4", E8M0, 32), fp4_layer("NVFP4", E4M3, 16)};
  for (const ir::TypeInfo& type : ir::kTypes) {
    if (type.dtype != Pred) add_places_of(type.dtype, cases);
  }
  for (Case& each : cases) each.options.device = device, each.options.kernel = kernel;
  return cases;
}

TEST(ElementTypes, MatchTheReferenceOnTheCpu) { expect_all_match_reference(cases_for(Device::Cpu, "")); }

TEST(ElementTypes, Fp4WeightsStayFourBitsWide) {
  for (Case each : {fp4_layer("MXFP4", E8M0, 32), fp4_layer("NVFP4", E4M3, 16)}) {
    each.options.target = "sm_80";
    const Explanation explanation = explain(each.graph, each.options);
    ASSERT_EQ(explanation.steps.size(), 1) << explanation.text();
    EXPECT_THAT(explanation.text(), testing::HasSubstr("f4e2m1fn")) << each.name;
    EXPECT_LE(explanation.packed_bytes, round_up(kN, 64) * round_up(kK, 64) * 5 / 8) << each.name;  // Whole units.
  }
}

TEST(ElementTypes, WideIntegersAreNotRoundedToTf32) {
  for (const DType dtype : {S16, U16}) {
    EXPECT_THAT(explain(wide_integers(dtype).graph, {.target = "sm_90"}).text(),
                testing::AllOf(testing::HasSubstr("summed in f32"), testing::Not(testing::HasSubstr("tf32"))));
  }
}

TEST(GpuElementTypes, WideIntegersKeepAllTheirBits) {
  SKIP_WITHOUT_GPU();
  expect_all_match_reference({wide_integers(S16), wide_integers(U16)});
}

TEST(GpuElementTypes, MatchTheReferenceOnPortable) {
  SKIP_WITHOUT_GPU();
  expect_all_match_reference(cases_for(Device::Cuda, "portable"));
}

TEST(GpuElementTypes, MatchTheReferenceOnTheKernelsThatAreChosen) {
  SKIP_WITHOUT_GPU();
  expect_all_match_reference(cases_for(Device::Cuda, ""));
}

}  // namespace
}  // namespace fusemm::test
