#include "fusemm/fusemm.h"
#include "ir/public.h"
#include "tests/int4/layers.h"
#include "tests/support/fusion.h"
#include "tests/support/gpu.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;
using testing::AnyOf;
using testing::HasSubstr;
using testing::StartsWith;

std::vector<Case> all_cases(Device device) {
  std::vector<Case> cases = tuned_cases();
  for (Case& each : portable_cases()) cases.push_back(std::move(each));
  for (Case& each : cases) each.options.device = device;
  return cases;
}

Explanation explain_for_hopper(const Case& each) {
  return explain(each.graph, {.target = "sm_90", .constants = each.options.constants, .use_tuning_records = false});
}

TEST(Linear, NaturalSpellingsReachTheTunedKernels) {
  for (const Case& each : tuned_cases()) {
    const Explanation explanation = explain_for_hopper(each);
    EXPECT_EQ(explanation.steps.size(), each.most_steps) << each.name;
    EXPECT_THAT(explanation.steps.back().kernel, AnyOf(StartsWith("streamed"), StartsWith("tiled")))
        << each.name << "\n"
        << explanation.text();
  }
}

TEST(Linear, TheRestRunInOneStepToo) {
  for (const Case& each : portable_cases()) EXPECT_EQ(explain_for_hopper(each).steps.size(), 1) << each.name;
}

TEST(Linear, HoppersPlansMatchTheReference) {
  for (const Case& each : all_cases(Device::Cpu)) {
    const Setting setting{.constants = each.options.constants, .inputs = each.inputs};
    EXPECT_TRUE(computes(plan_of(ir_of(each.graph), setting), ir_of(each.graph), setting)) << each.name;
  }
}

TEST(Linear, MatchesTheReferenceOnTheCpu) { expect_all_match_reference(all_cases(Device::Cpu)); }

TEST(GpuLinear, MatchesTheReference) {
  SKIP_WITHOUT_GPU();
  expect_all_match_reference(all_cases(Device::Cuda));
}

TEST(Linear, PacksOnceAndAlikeForEveryTokenCount) {
  const auto packed_sizes = [](int64_t m) {
    const Case each = case_of({.m = m, .n = 128, .ordered = true});
    std::vector<int64_t> sizes;
    for (const plan::Buffer& buffer : plan_of(ir_of(each.graph), {.constants = each.options.constants}).buffers) {
      if (buffer.role == plan::Buffer::Role::Packed) sizes.push_back(buffer.bytes);
    }
    return sizes;
  };
  for (const int64_t m : {1, 2, 128, 4096})
    EXPECT_THAT(packed_sizes(m), testing::ElementsAre(128 * 256, 128 * 8, 2048));
}

TEST(Linear, ComputesWhatGptqMeans) {
  const std::vector<double> groups{1, 0, 2, 0, 1};
  const std::vector<double> codes{3, 15, 0, 9, 7}, scales{0.5, 2, -3}, zeros{8, 1, 4}, tokens{1, -2, 3, 5, 7};
  double sum = 0;
  for (int k = 0; k < 5; ++k) sum += tokens[k] * (codes[k] - zeros[groups[k]]) * scales[groups[k]];

  Graph graph;
  const auto given = [&](const TensorType& type, const auto& values) {
    return graph.constant(tensor_of(type, values));
  };
  graph.output(
      linear(given({F32, {5}}, tokens), {.codes = given({U4, {1, 5}}, codes),
                                         .scale = given({F32, {1, 3}}, scales),
                                         .zero = given({U4, {1, 3}}, zeros),
                                         .group_size = 2,
                                         .order = graph.constant(activation_order(tensor_of({S32, {5}}, groups), 2))}));
  EXPECT_EQ(evaluate(graph, {})[0].at(0), sum);
}

TEST(Linear, AnOrderNeedsEqualGroups) {
  const auto error = [](const std::vector<double>& groups) {
    return error_of([&] { activation_order(tensor_of({S32, {5}}, groups), 2); });
  };
  EXPECT_THAT(error({0, 1, 1, 2, 2}), HasSubstr("group 0 has 1 columns, not 2"));
  EXPECT_THAT(error({0, 0, 1, 1, 3}), HasSubstr("column 4 is in group 3, but groups of 2 are numbered 0 to 2"));
}

TEST(Linear, ScalesThatFitNoGroupingAreToldTheShapeExpected) {
  Graph graph;
  const Value x = graph.parameter({BF16, {4, 7392}});
  QuantizedWeights weights{.codes = graph.parameter({S4, {64, 7392}}), .scale = graph.parameter({BF16, {64, 57}})};
  EXPECT_THAT(error_of([&] { linear(x, weights); }), HasSubstr("fits no grouping; expected a shape such as [64,56]"));
  weights.group_size = 128;
  EXPECT_THAT(error_of([&] { linear(x, weights); }), HasSubstr("need shape [64,58]"));
}

TEST(Linear, ATransposedScaleOrZeroPointIsRefused) {
  Graph graph;
  const Value x = graph.parameter({BF16, {4, 512}});
  QuantizedWeights weights{.codes = graph.parameter({U4, {256, 512}}), .scale = graph.parameter({BF16, {4, 256}})};
  EXPECT_THAT(error_of([&] { linear(x, weights); }), HasSubstr("scale is bf16[4,256], but must have shape [256,"));
  weights.scale = transpose(weights.scale, {1, 0});
  weights.zero = graph.parameter({U4, {1, 256}});
  EXPECT_THAT(error_of([&] { linear(x, weights); }), HasSubstr("zero point is u4[1,256], but must have shape [256,"));
}

TEST(Linear, QuantizedTokensStayQuantizedUnderAnOrder) {
  Graph graph;
  const QuantizedValue x{graph.parameter({E4M3, {3, 256}}), graph.parameter({F32, {3, 1}})};
  Tensor groups({S32, {256}});
  for (int64_t k = 0; k < 256; ++k) groups.set(k, static_cast<double>(k % 2));
  const QuantizedWeights weights{.codes = graph.parameter({S4, {8, 256}}),
                                 .scale = graph.parameter({BF16, {8, 2}}),
                                 .order = graph.constant(activation_order(groups, 128))};
  graph.output(linear(x, weights));
  const Explanation explanation = explain(graph, {.target = "sm_90", .constants = {2, 3}});
  EXPECT_THAT(explanation.steps.back().kernel, StartsWith("streamed")) << explanation.text();

  Graph spelled;
  const Value codes = spelled.parameter(x.codes.type());
  const Value tokens = dequantize(codes, spelled.parameter(x.scale.type()));
  spelled.output(linear(tokens,
                        {.codes = spelled.parameter(weights.codes.type()),
                         .scale = spelled.parameter(weights.scale.type()),
                         .order = spelled.constant(activation_order(groups, 128))},
                        {.result_type = BF16}));
  std::vector<Tensor> inputs;
  for (const TensorType& type : graph.parameter_types()) inputs.push_back(Tensor::random(type, inputs.size()));
  EXPECT_EQ(evaluate(graph, inputs), evaluate(spelled, inputs));
}

TEST(Linear, ACodeOutOfRangeIsNamed) {
  Case each = case_of({.n = 8});
  each.inputs[1].bytes()[515] = std::byte{8};
  const Program program = compile(each.graph, {.device = Device::Cpu});
  const auto is_named = HasSubstr("holds 8 at [1,3], outside the range of s4, -8 to 7; expected s4[8,512]");
  EXPECT_THAT(error_of([&] { program.run(each.inputs); }), is_named);
  EXPECT_THAT(error_of([&] { program.parameters()[1].encode(each.inputs[1]); }), is_named);
  EXPECT_THAT(error_of([&] { evaluate(each.graph, each.inputs); }), is_named);
  EXPECT_THAT(error_of([&] { Graph().constant(each.inputs[1]); }), is_named);
}

}  // namespace
}  // namespace fusemm::test
