// The mma.sync and wgmma attention kernels: compiled for each GPU, and run on the GPU.

#include <gmock/gmock.h>

#include "fusemm/program.h"
#include "fusemm/tune.h"
#include "tests/attention/every_loop.h"
#include "tests/support/gpu.h"

namespace fusemm::attention_test {

INSTANTIATE_TEST_SUITE_P(, GpuEveryLoop,
                         testing::Values(Loops{
                             "MmaSyncAndWgmma",
                             {"attention keys=64", "attention keys=128", "attention queries=64",
                              "attention queries=128", "attention wgmma queries=64", "attention wgmma queries=128"}}),
                         testing::PrintToStringParamName());

namespace {

// Each size of a step, and the tile for GPUs with little shared memory.
TEST(GpuAttention, OtherTiles) {
  SKIP_WITHOUT_GPU();
  const std::vector<double> lengths{900, 31};
  for (const DType cache : {BF16, E4M3}) {
    expect_every_kernel_right({{.cache = cache, .group = 96, .lengths = lengths, .page_size = 48}},
                              {"attention wgmma queries=64 keys=64", "attention wgmma queries=64 keys=128",
                               "attention wgmma queries=128 keys=64", "attention wgmma queries=128 keys=128"});
  }
  expect_every_kernel_right({latent_caches()[0]},
                            {"attention wgmma queries=64 keys=32", "attention wgmma queries=64 keys=64"});
  expect_every_kernel_right({{.head_size = 576, .lengths = lengths, .value_size = 512}}, {"attention keys=32"});
}

// Each block fills an SM and has a slice of the merge, so the first wait for others that cannot start.
TEST(GpuAttention, MergesWhenNotAllBlocksRunAtOnce) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(
      {{.head_size = 576, .kv_heads = 1, .group = 64, .lengths = {6400}, .value_size = 512, .is_latent = true}},
      {"attention wgmma queries=64 keys=32 stages=4 blocks=200"});
}

// Blocks without keys, blocks without rows, and blocks with several.
TEST(GpuAttention, OneRequestMergesInClusters) {
  SKIP_WITHOUT_GPU();
  std::vector<Problem> problems{
      {.cache = E4M3, .group = 4, .lengths = {3001}, .page_size = 16, .scale_rank = 1},
      {.head_size = 64, .kv_heads = 1, .group = 7, .tokens = 5, .lengths = {900}, .window = 333},
      {.cache = E4M3, .head_size = 256, .group = 1, .lengths = {700}}};
  for (const double length : {0, 1, 100, 2048}) {
    problems.push_back({.kv_heads = 4, .lengths = {length}, .capacity = 2048, .has_log_sum_exp = true});
  }
  expect_every_kernel_right(problems, {"attention cluster=16 keys=64", "attention cluster=8 keys=128",
                                       "attention cluster=8 queries=64", "attention wgmma cluster=8"});
  expect_every_kernel_right({{.kv_heads = 16, .group = 3, .lengths = {500}}},
                            {"attention cluster=4 keys=64", "attention cluster=2 keys=64"});
}

TEST(Attention, CompilesForEveryGpuWithoutSpills) {
  SKIP_WITHOUT_NVRTC();
  const std::vector<std::tuple<const char*, DType, const char*>> forms{{"sm_80", E4M3, "attention keys=64"},
                                                                       {"sm_89", BF16, "attention queries=64"},
                                                                       {"sm_90", E4M3, "attention keys=128"},
                                                                       {"sm_90", BF16, "attention queries=128"},
                                                                       {"sm_90", E4M3, "attention cluster=16 keys=128"},
                                                                       {"sm_90", BF16, "attention wgmma queries=128"},
                                                                       {"sm_90", E4M3, "attention wgmma queries=64"},
                                                                       {"sm_120", BF16, "attention keys=64"}};
  const auto expect_clean = [](const Graph& graph, const char* target, const char* kernel) {
    const std::vector<CompiledKernel> kernels = precompile(graph, {.target = target, .kernel = kernel});
    ASSERT_EQ(kernels.size(), 1) << target;
    EXPECT_THAT(kernels[0].log, testing::HasSubstr(" 0 bytes spill stores")) << target << ", " << kernel;
    EXPECT_THAT(kernels[0].log, testing::Not(testing::HasSubstr("C75"))) << "its wgmmas are serialized: " << kernel;
  };
  for (const auto& [target, cache, kernel] : forms) {
    const bool has_many_rows = std::string_view(kernel).find("queries") != std::string_view::npos;
    const Graph graph =
        graph_of({.cache = cache, .group = has_many_rows ? 128 : 8, .lengths = {4096}, .page_size = 64});
    expect_clean(graph, target, kernel);
  }
  const Graph latent = graph_of(latent_caches()[1]);
  expect_clean(latent, "sm_90", "attention wgmma");
  for (const char* target : {"sm_80", "sm_89"}) EXPECT_EQ(precompile(latent, {.target = target}).size(), 1) << target;
}

TEST(GpuAttention, TunerAcceptsEveryCandidate) {
  SKIP_WITHOUT_GPU();
  const Graph graph = graph_of({.lengths = std::vector<double>(8, 2048), .page_size = 64, .has_log_sum_exp = true});
  const TuningReport report = tune(graph, {}, TuneOptions{.record = false});
  EXPECT_THAT(report.warnings, testing::IsEmpty());
  ASSERT_EQ(report.steps.size(), 1);
  EXPECT_GE(report.steps[0].candidates.size(), 4);
  for (const TuningReport::Candidate& each : report.steps[0].candidates) EXPECT_EQ(each.failure, "") << each.kernel;
}

}  // namespace
}  // namespace fusemm::attention_test
