#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "bench/runner.h"
#include "bench/sample.h"
#include "cuda/device.h"
#include "fusemm/evaluate.h"
#include "fusemm/explain.h"

namespace fusemm::bench {
namespace {

using testing::IsEmpty;

std::vector<Result> results_of(const Selection& selection, Device device) {
  std::vector<Result> results;
  run_cases(
      select_cases(selection).cases, {.device = device},
      {[&](const Result& result) { results.push_back(result); }, [](const std::string&) {}, [](const Progress&) {}});
  return results;
}

/// What rounding alone explains: 2.7e-2 for an E4M3 result, 1.7e-3 for each rounding to BF16.
void expect_only_rounding(const Result& result) {
  SCOPED_TRACE(result.family + " " + result.name + " " + result.backend + " " + result.kernel);
  EXPECT_EQ(result.failure, "");
  EXPECT_GT(result.us, 0);
  EXPECT_GT(result.relative_error, 1e-5) << "the reference must not be rounded as the result is";
  EXPECT_LT(result.relative_error, result.family == "fp8_relu_requant" ? 4e-2 : 5e-3);
}

TEST(Suite, TheRecordedOneHasItsCases) {
  const Suite suite = select_cases({.suite = "bench/suite.csv"});
  EXPECT_EQ(suite.cases.size(), 196 + 30 + 8 + 3 + 32 + 72 + 15 + 72);
  EXPECT_THAT(suite.skipped, ::testing::Contains("serve_llama8b_w4a16"));
  EXPECT_TRUE(std::ranges::is_sorted(suite.cases, {}, [](const Case& c) { return std::pair(c.size.k, c.size.n); }));
}

TEST(Suite, AFamilyWithoutCasesGetsItsSiblings) {
  const Suite suite =
      select_cases({.suite = "bench/suite.csv", .families = {"w4a16_zero", "fp8_relu_requant", "bf16_grouped"}});
  EXPECT_EQ(suite.cases.size(), 24 + 4 + 8);
  EXPECT_THAT(suite.skipped, IsEmpty());
}

TEST(Suite, GivenSizesReplaceTheFiles) {
  const Suite suite = select_cases({"bench/suite.csv", {"bf16"}, {"3x5x7", "3x5x7", "1x8192x8192"}});
  ASSERT_EQ(suite.cases.size(), 2);
  EXPECT_EQ(suite.cases[0].name(), "3x5x7");
}

TEST(Suite, GroupedFamiliesTakeFourSizes) {
  const Suite suite = select_cases({"", {"bf16", "bf16_grouped"}, {"3x5x7", "2x3x5x9"}});
  ASSERT_EQ(suite.cases.size(), 2);
  EXPECT_EQ(suite.cases[1].name(), "2x3x5x9");
  EXPECT_EQ(suite.cases[1].size, (Size{3, 5, 9, 2}));
  EXPECT_THROW(select_cases({"", {"bf16_grouped"}, {"3x5x7"}}), Error);
}

TEST(Families, UnevenLoadsUseAllRowsAndThreeExpertsOfEight) {
  for (const int64_t groups : {1, 5, 13, 32}) {
    const std::vector<double> counts = family_named("fp8_block_uneven")->inputs({4, 8, 8, groups}).back().values;
    EXPECT_EQ(std::accumulate(counts.begin(), counts.end(), 0.0), 4 * groups);
    EXPECT_TRUE(groups % 8 != 0 || std::ranges::count(counts, 0) == groups / 8 * 5) << groups;
  }
}

TEST(Families, RaggedLengthsKeepTheirMeanAndNoPageIsShared) {
  const Case item = select_cases({"", {"decode_bf16_ragged"}, {"9x8x2x64x1000"}}).cases.at(0);
  EXPECT_EQ(item.name(), "9x8x2x64x1000");
  const std::vector<Input> inputs = item.family->inputs(item.size);
  const std::vector<double>& lengths = inputs[2].values;
  EXPECT_EQ(std::accumulate(lengths.begin(), lengths.end(), 0.0), 9 * 1000);
  EXPECT_GT(std::ranges::max(lengths), 10 * std::ranges::min(lengths));
  std::vector<double> used;
  for (int64_t request = 0; request < 9; ++request) {
    const auto row = inputs[3].values.begin() + request * inputs[3].type.shape[1];
    used.insert(used.end(), row, row + ceil_div(static_cast<int64_t>(lengths[request]), 64));
  }
  std::vector<double> all(inputs[1].type.shape[0]);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_NE(used, all);
  EXPECT_THAT(used, testing::UnorderedElementsAreArray(all));
}

TEST(Sample, IsSpreadAndHasTheEdges) {
  const Sample sample = spread_sample({4096, 1000, 1});
  EXPECT_EQ(sample.rows.front(), 0);
  EXPECT_EQ(sample.rows.back(), 4095);
  EXPECT_EQ(sample.columns.back(), 999);
  EXPECT_EQ(std::ranges::adjacent_find(sample.columns, std::greater_equal()), sample.columns.end());
  EXPECT_TRUE(std::ranges::any_of(sample.rows, [](int64_t row) { return row % 16 > 8 && row < 4095; }));
  EXPECT_THAT(spread_sample({2, 3, 1}).columns, testing::ElementsAre(0, 1, 2));
}

TEST(Sample, GivesTheAmaxOfTheWhole) {
  const Case item{family_named("fp8_relu_requant"), {200, 700, 64}};
  std::vector<Tensor> inputs;
  std::vector<SharedTensor> shared;
  for (const Input& input : item.family->inputs(item.size)) {
    shared.push_back(std::make_shared<Tensor>(inputs.emplace_back(generate(input))));
  }
  const std::vector<Tensor> whole = evaluate(item.family->graph(item.size), inputs);
  const Program program = compile(item.family->graph(item.size), {.device = Device::Cpu});
  std::vector<Buffer> outputs;
  for (int i = 0; i < 2; ++i) outputs.push_back(Buffer::holding(Device::Cpu, program.results()[i].encode(whole[i])));

  const Observation seen = observe(item.size, program.results(), outputs);
  EXPECT_EQ(reference(item, shared, seen.sample)[1].at(0), whole[1].at(0));
  EXPECT_LT(reference(item, shared, spread_sample(item.size))[1].at(0), whole[1].at(0));
  EXPECT_LT(whole[1].at(0) * inputs[5].at(0), 448) << "nothing should be clamped";
}

TEST(Families, EachIsOneStep) {
  for (const Family& family : families()) {
    if (family.name == "mlp_fp8_block" || family.form == Form::Routed) continue;
    SCOPED_TRACE(family.name);
    const bool is_attention = family.form == Form::Attention;
    const Size size{16, is_attention ? 128 : 4096, 4096, family.form == Form::MxNxK ? 1 : 8, is_attention ? 2 : 1};
    const Job job = job_of({&family, size}, {.target = "cpu"});
    const Explanation explanation = explain(job.graph, job.options);
    ASSERT_EQ(explanation.steps.size(), 1);
    EXPECT_EQ(explanation.steps[0].kind, is_attention ? "attention" : "matmul");
  }
}

TEST(Families, EachAgreesWithItsReferenceOnTheCpu) {
  const std::vector<Result> results =
      results_of({.sizes = {"1x400x256", "33x150x256", "9x77x200", "9x1x400x256", "3x33x150x256", "5x9x77x201",
                            "1x8x2x64x70", "3x6x3x128x33", "5x2x1x64x1700"}},
                 Device::Cpu);
  EXPECT_EQ(results.size(), 3 * (families().size() - std::ranges::count(families(), Form::Routed, &Family::form)));
  std::ranges::for_each(results, expect_only_rounding);
}

TEST(Families, EachRoutedLayerAgreesWithItsReferenceOnTheCpu) {
  const std::vector<Result> results =
      results_of({.families = {"moe_fp8_block", "moe_w4a16", "moe_mxfp4"}, .sizes = {"1x4x4x128x256", "5x6x2x256x128"}},
                 Device::Cpu);
  EXPECT_EQ(results.size(), 6);
  for (const Result& result : results) {
    EXPECT_EQ(result.failure, "") << result.family;
    EXPECT_GT(result.relative_error, 1e-5) << result.family;
    EXPECT_LT(result.relative_error, family_named(result.family)->tolerance) << result.family;
  }
}

TEST(Calibration, SharesNoLayerWithTheShapesThatAreScored) {
  const auto layers_of = [](const std::string& file) {
    std::set<std::pair<int64_t, int64_t>> layers;
    for (const Case& item : select_cases({.suite = file}).cases) layers.emplace(item.size.n, item.size.k);
    return layers;
  };
  auto fitted = layers_of("bench/calibration/shapes.csv");
  fitted.merge(layers_of("bench/calibration/sm80_shapes.csv"));
  for (const auto& [n, k] : layers_of("bench/suite.csv")) EXPECT_FALSE(fitted.contains({n, k})) << n << "x" << k;
}

TEST(Families, AutoTimesTheCostModelsChoice) {
  const Case item{family_named("bf16"), {4, 8, 16}};
  std::vector<Result> results;
  run_cases({&item, 1}, {.device = Device::Cpu, .backend = "auto"},
            {.result = [&](const Result& result) { results.push_back(result); }, .progress = [](const Progress&) {}});
  ASSERT_EQ(results.size(), 1);
  EXPECT_EQ(results[0].backend, "auto");
  expect_only_rounding(results[0]);
}

#ifndef FUSEMM_CPU_ONLY
// On an H100, cuBLASLt took 1.5 and 1.6 times our time for these.
TEST(Families, TheLibraryIsNotChosenWhereItIsSlow) {
  const auto backend = [](const char* family, const Size& size) {
    const Options options{
        .target = "sm_90", .constants = family_named(family)->constants(), .use_tuning_records = false};
    return explain(family_named(family)->graph(size), options).steps.back().backend;
  };
  EXPECT_EQ(backend("fp8_row", {769, 9216, 3072}), "native");
  EXPECT_EQ(backend("bf16", {513, 2304, 9216}), "native");
  EXPECT_EQ(backend("bf16", {385, 4608, 3584}), "native");
  EXPECT_EQ(backend("fp8_tensor_fast", {193, 15360, 5120}), "native");
}
#endif

TEST(Families, AWrongResultIsAFailureWithoutAnErrorFigure) {
  Family wrong = *family_named("bf16");
  wrong.outputs = [](std::span<const Value> in, Purpose purpose) {
    const Value y = family_named("bf16")->outputs(in, purpose)[0];
    return std::vector{purpose == Purpose::Timing ? y * 1.1 : y};
  };
  const Case item{&wrong, {4, 8, 16}};
  std::vector<Result> results;
  run_cases({&item, 1}, {.device = Device::Cpu},
            {.result = [&](const Result& result) { results.push_back(result); }, .progress = [](const Progress&) {}});
  ASSERT_EQ(results.size(), 1);
  EXPECT_THAT(results[0].failure, testing::HasSubstr("the result is wrong"));
  EXPECT_TRUE(std::isnan(results[0].relative_error));
}

TEST(GpuBench, TimesAndChecksEachBackend) {
  if (const auto reason = cuda::unavailable_reason()) GTEST_SKIP() << *reason;
  const std::vector<Result> results =
      results_of({.families = {"fp8_tensor", "fp8_relu_requant", "w4a16"}, .sizes = {"16x4096x4096"}}, Device::Cuda);
  EXPECT_EQ(std::ranges::count(results, "native", &Result::backend), 3);
  std::ranges::for_each(results, expect_only_rounding);
  for (const Result& result : results) EXPECT_GT(result.floor_us, 0);
}

}  // namespace
}  // namespace fusemm::bench
