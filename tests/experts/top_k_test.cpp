#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "fusemm/fusemm.h"
#include "support/text.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"

namespace fusemm::experts_test {
namespace {

using enum DType;
using test::error_of;
using test::tensor_of;
using test::values_of;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;

std::vector<Tensor> run(const Graph& graph, const std::vector<Tensor>& inputs) {
  return compile(Graph::parse(to_string(graph)), {.device = Device::Cpu}).run(inputs);
}

// Narrow types and planted rows give many ties.
std::vector<test::Case> top_k_cases(Device device) {
  std::vector<test::Case> cases;
  const auto add = [&](const TensorType& type, int64_t k, bool transposed = false) {
    test::Case& each = cases.emplace_back(format("{} of {}", k, to_string(type)), Graph(), Options{.device = device});
    Tensor& scores = each.inputs.emplace_back(Tensor::random(type, k, 3));
    const std::array<double, 5> planted{NAN, 0.0, -0.0, -INFINITY, INFINITY};
    for (int64_t i = 0; i < std::min<int64_t>(scores.type().elements(), 40); ++i) scores.set(i, planted.at(i % 5));
    const Value x = each.graph.parameter(type);
    const auto [values, indices] = top_k(transposed ? transpose(x) : x, k);
    each.graph.output(values);
    each.graph.output(indices);
  };
  add({F32, {1}}, 1);
  add({F32, {70, 128}}, 8);
  add({BF16, {2, 3, 33}}, 33);
  add({F16, {5, 1024}}, 10);
  add({S8, {100, 9}}, 7, true);
  add({S32, {4, 600}}, 40);
  add({E5M2, {3, 50000}}, 50);
  add({F32, {2, 2048}}, 300);
  add({F32, {0, 8}}, 2);
  add({F32, {3, 8}}, 0);
  return cases;
}

std::pair<std::vector<double>, std::vector<double>> chosen(const std::vector<double>& logits, int64_t k,
                                                           RouterOptions options,
                                                           const std::vector<double>& bias = {}) {
  Graph graph;
  std::vector inputs{tensor_of({F32, {1, std::ssize(logits)}}, logits), tensor_of({F32, {std::ssize(bias)}}, bias)};
  const Value x = graph.parameter(inputs[0].type()), correction = graph.parameter(inputs[1].type());
  if (!bias.empty()) options.bias = correction;
  const auto [indices, weights] = choose_experts(x, k, options);
  graph.output(indices);
  graph.output(weights);
  const std::vector<Tensor> got = run(graph, inputs);
  return {values_of(got[0]), values_of(got[1])};
}

auto is_choice(const std::vector<double>& indices, const std::vector<double>& weights) {
  return testing::Pair(indices, Pointwise(DoubleNear(1e-6), weights));
}

TEST(TopK, RanksNanFirstAndBreaksTiesTowardsTheLowerIndex) {
  Graph graph;
  graph.output(top_k(graph.parameter({F32, {7}}), 6).indices);
  EXPECT_THAT(values_of(run(graph, {tensor_of({F32, {7}}, {-0.0, 2, -INFINITY, -NAN, 0, 2, NAN})})[0]),
              ElementsAre(3, 6, 1, 5, 0, 4));
}

TEST(TopK, MatchesTheReference) { test::expect_all_match_reference(top_k_cases(Device::Cpu)); }

TEST(TopK, OfALongRowIsTheStartOfAStableSort) {
  for (const auto& [type, k] : {std::pair<TensorType, int64_t>{{E5M2, {2, 70001}}, 50}, {{S8, {1, 9000}}, 700}}) {
    for (const bool is_level : {false, true}) {
      const int64_t length = type.shape[1];
      const double lowest = type.dtype == S8 ? -128 : -INFINITY;
      const Tensor scores = is_level ? Tensor(type, std::vector(type.elements(), lowest)) : Tensor::random(type, 1);
      std::vector<double> expected;
      for (int64_t row = 0; row < type.shape[0]; ++row) {
        std::vector<double> order(length);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, std::greater(),
                                 [&](double i) { return scores.at(row * length + static_cast<int64_t>(i)); });
        expected.insert(expected.end(), order.begin(), order.begin() + k);
      }
      Graph graph;
      graph.output(top_k(graph.parameter(type), k).indices);
      EXPECT_EQ(values_of(run(graph, {scores})[0]), expected) << to_string(type);
    }
  }
}

TEST(TopK, IsReadInXlasTotalOrder) {
  const auto indices = [](const std::string& text) {
    return values_of(run(Graph::parse(text), {tensor_of({BF16, {4}}, {-0.0, 0, -1, 0})})[1]);
  };
  const std::string hlo = "HloModule m ENTRY e { x = bf16[4] parameter(0) ROOT t = (bf16[3], s32[3]) topk(x), k=3";
  EXPECT_THAT(indices(hlo + ", largest=true }"), ElementsAre(1, 3, 0));
  EXPECT_THAT(indices(hlo + ", largest=false }"), ElementsAre(2, 0, 1));
  EXPECT_THAT(indices(R"(func.func @main(%x: tensor<4xbf16>) -> (tensor<2xbf16>, tensor<2xi32>) {
      %v, %i = chlo.top_k(%x, k = 2) : tensor<4xbf16> -> (tensor<2xbf16>, tensor<2xi32>)
      return %v, %i : tensor<2xbf16>, tensor<2xi32> })"),
              ElementsAre(1, 3));
}

TEST(TopK, BadInputIsNamed) {
  Graph graph;
  const Value x = graph.parameter({F32, {2, 6}});
  EXPECT_THAT(error_of([&] { top_k(x, 7); }), HasSubstr("k is 7"));
  EXPECT_THAT(error_of([&] { top_k(convert(x, F64), 1); }), HasSubstr("f32 or s32 can hold"));
  EXPECT_THAT(error_of([&] { choose_experts(x, 3, {.groups = 3}); }), HasSubstr("to the 2 experts"));
  EXPECT_THAT(error_of([&] { choose_experts(x, 1, {.groups = 4}); }), HasSubstr("groups must be of one size"));
  EXPECT_THAT(error_of([&] { choose_experts(x, 1, {.bias = x}); }), HasSubstr("floats of shape [6]"));
}

TEST(Router, TakesTheSoftmaxBeforeOrAfterChoosing) {
  const std::vector logits{std::log(1), std::log(4), std::log(1), std::log(2)};
  EXPECT_THAT(chosen(logits, 3, {.renormalize = false}), is_choice({1, 3, 0}, {0.5, 0.25, 0.125}));
  EXPECT_THAT(chosen(logits, 2, {.scale = 3, .shared_experts = 2}), is_choice({1, 3, 4, 5}, {2, 1, 1, 1}));
}

TEST(Router, ChoosesWithTheBiasAndWeighsWithoutIt) {
  const std::vector logits{0.0, std::log(3), -std::log(3)};
  const RouterOptions sigmoid{.scoring = Scoring::Sigmoid};
  EXPECT_THAT(chosen(logits, 2, sigmoid, {0, 0, 1}), is_choice({2, 1}, {0.25, 0.75}));
  EXPECT_THAT(chosen({-200, -200}, 2, sigmoid), is_choice({0, 1}, {0, 0}));
}

TEST(Router, RatesAGroupByItsBestScoreOrWithABiasByItsBestTwo) {
  const RouterOptions options{.scoring = Scoring::Sigmoid, .groups = 3, .top_groups = 1};
  const std::vector<double> logits{9, -9, 1, 1, 2, -1};
  EXPECT_THAT(chosen(logits, 2, options).first, ElementsAre(0, 1));
  EXPECT_THAT(chosen(logits, 2, options, std::vector(6, 0.0)).first, ElementsAre(2, 3));
}

TEST(GpuTopK, MatchesTheReference) {
  SKIP_WITHOUT_GPU();
  test::expect_all_match_reference(top_k_cases(Device::Cuda));
}

}  // namespace
}  // namespace fusemm::experts_test
