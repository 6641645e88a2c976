#include <gmock/gmock.h>

#include <cmath>

#include "fusemm/fusemm.h"
#include "support/text.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;

constexpr int64_t kRows = 6;

Graph quantizer(int64_t k_size, const WeightQuantizeOptions& options) {
  Graph graph;
  const QuantizedWeights weights = quantize_weights(graph.parameter({BF16, {kRows, k_size}}), options);
  graph.output(weights.codes);
  graph.output(weights.scale);
  if (weights.zero) graph.output(*weights.zero);
  return graph;
}

// Row 0 is all zeros, row 1 positive, and row 2 too small for a scale in F16.
Tensor weight_of(int64_t k_size) {
  Tensor weight = Tensor::random({BF16, {kRows, k_size}}, 1);
  for (int64_t k = 0; k < k_size; ++k) {
    weight.set(k, 0);
    weight.set(k_size + k, 1 + std::abs(weight.at(k_size + k)));
    weight.set(2 * k_size + k, 1e-9 * weight.at(2 * k_size + k));
  }
  return weight;
}

void expect_nearest_codes(Device device, int64_t k_size, const WeightQuantizeOptions& options) {
  SCOPED_TRACE(format("K = {}, groups of {}, symmetric: {}", k_size, options.group_size, options.symmetric));
  const Tensor weight = weight_of(k_size);
  const std::vector<Tensor> parts = compile(quantizer(k_size, options), {.device = device}).run({&weight, 1});
  const int64_t size = options.group_size == 0 ? k_size : options.group_size;
  const int64_t groups = (k_size + size - 1) / size;
  ASSERT_EQ(parts[1].type(), (TensorType{options.scale_type.value_or(BF16), {kRows, groups}}));
  for (int64_t i = 0; i < kRows * k_size; ++i) {
    const int64_t group = i / k_size * groups + i % k_size / size;
    const double code = parts[0].at(i);
    const double scale = parts[1].at(group);
    const double steps = code - (options.symmetric ? 0 : parts[2].at(group));
    // A scale that was rounded down by 2^-8 leaves the top of the range 15 times as far beyond the last code.
    const double most = code == 15 ? 0.5 + 15 * 0x1p-8 : 0.5 + 1e-6;
    ASSERT_LE(std::abs(weight.at(i) / scale - steps), most) << "element " << i;
    ASSERT_LE(scale, 1);
  }
}

void expect_all_nearest(Device device) {
  for (const bool symmetric : {true, false}) {
    expect_nearest_codes(device, 256, {.symmetric = symmetric});
    expect_nearest_codes(device, 97, {.group_size = 40, .symmetric = symmetric, .scale_type = F16});
    expect_nearest_codes(device, 96, {.group_size = 0, .symmetric = symmetric, .scale_type = F32});
  }
}

TEST(Quantizer, ChoosesTheNearestCodeForTheStoredScale) { expect_all_nearest(Device::Cpu); }

TEST(GpuQuantizer, ChoosesTheNearestCodeForTheStoredScale) {
  SKIP_WITHOUT_GPU();
  expect_all_nearest(Device::Cuda);
}

TEST(Quantizer, UsesTheWholeRange) {
  const Tensor weight = tensor_of({BF16, {1, 4}}, {-3.5, 4, 0, 1});
  const auto codes = [&](bool symmetric) {
    Graph graph;
    graph.output(quantize_weights(graph.constant(weight), {.symmetric = symmetric}).codes);
    return values_of(evaluate(graph, {})[0]);
  };
  EXPECT_THAT(codes(true), testing::ElementsAre(-6, 7, 0, 2));
  EXPECT_THAT(codes(false), testing::ElementsAre(0, 15, 7, 9));
}

TEST(Quantizer, FiniteWeightsGetFiniteScales) {
  const auto parts = [](const std::vector<double>& weight, const WeightQuantizeOptions& options) {
    const Tensor input = tensor_of({F32, {1, 4}}, weight);
    Graph graph;
    const QuantizedWeights weights = quantize_weights(graph.parameter(input.type()), options);
    graph.output(weights.codes);
    graph.output(weights.scale);
    const std::vector<Tensor> got = compile(graph, {.device = Device::Cpu}).run({&input, 1});
    return std::pair(values_of(got[0]), got[1].at(0));
  };
  using testing::ElementsAre;
  using testing::Pair;
  EXPECT_THAT(parts({1e6, -1e9, 131008, 0}, {.scale_type = F16}), Pair(ElementsAre(7, -7, 2, 0), 65504));
  EXPECT_THAT(parts({1e7, -65504, 131008, 0}, {.symmetric = false, .scale_type = F16}),
              Pair(ElementsAre(15, 0, 3, 1), 65504));
  EXPECT_THAT(parts({9 * 0x1.8p124, -6 * 0x1.8p124, 0, 0x1.8p124}, {.symmetric = false}),
              Pair(ElementsAre(15, 0, 6, 7), 0x1.8p124));
  EXPECT_TRUE(std::isinf(parts({INFINITY, 1, 2, 3}, {.scale_type = F16}).second));
}

TEST(Quantizer, WholeGroupsTakeOneStep) {
  for (const bool symmetric : {true, false}) {
    EXPECT_EQ(explain(quantizer(256, {.symmetric = symmetric}), {.target = "sm_90"}).steps.size(), 1);
  }
}

TEST(Quantizer, BesideALayerItRunsWhilePacking) {
  for (const int64_t group : {0, 128}) {
    for (const bool symmetric : {true, false}) {
      Graph graph;
      const Value x = graph.parameter({BF16, {4, 320}});
      const Value weight = graph.parameter({BF16, {64, 320}});
      graph.output(linear(x, quantize_weights(weight, {.group_size = group, .symmetric = symmetric})));
      const Explanation explanation = explain(graph, {.target = "sm_90", .constants = {1}});
      EXPECT_EQ(explanation.steps.size(), 1);
      EXPECT_THAT(explanation.steps[0].kernel, testing::StartsWith("streamed")) << explanation.text();
      expect_matches_reference(graph, {.device = Device::Cpu, .constants = {1}});
    }
  }
}

TEST(Quantizer, RefusesWhatIsNoMatrixOfFloats) {
  Graph graph;
  EXPECT_THAT(error_of([&] { quantize_weights(graph.parameter({S8, {4, 4}})); }),
              testing::HasSubstr("floats of shape"));
  EXPECT_THAT(error_of([] { quantizer(8, {.scale_type = E4M3}); }), testing::HasSubstr("f16, bf16 or f32"));
}

}  // namespace
}  // namespace fusemm::test
