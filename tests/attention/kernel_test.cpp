// Every sort of attention kernel: compiled for each GPU, and run on the GPU.

#include <gmock/gmock.h>

#include <numbers>

#include "cuda/info.h"
#include "cuda/stream.h"
#include "fusemm/program.h"
#include "fusemm/tune.h"
#include "tests/attention/problems.h"
#include "tests/support/expected.h"
#include "tests/support/gpu.h"
#include "tests/support/guarded.h"
#include "tests/support/tensors.h"

namespace fusemm::attention_test {
namespace {

constexpr std::byte kNan{0xff};

Options forcing(const std::string& kernel) {
  return {.device = Device::Cuda, .kernel = kernel, .use_tuning_records = false};
}

// One of each main loop and M tile, as far as they fit this GPU.
std::vector<std::string> kernels_for(const Graph& graph) {
  std::vector<std::string> kernels{"attention keys=64",          "attention keys=128",
                                   "attention queries=64",       "attention queries=128",
                                   "attention wgmma queries=64", "attention wgmma queries=128"};
  std::erase_if(kernels, [&](const std::string& kernel) {
    return test::error_of([&] { explain(graph, forcing(kernel)); }) != "no error";
  });
  EXPECT_THAT(kernels, testing::Not(testing::IsEmpty()));
  return kernels;
}

// This also checks that old outputs do not matter, and that a second run gives the same bits.
void expect_every_kernel_right(const std::vector<Problem>& problems, const std::vector<std::string>& kernels = {}) {
  std::vector<test::Case> cases;
  for (const Problem& problem : problems) {
    test::Case made = case_of(problem);
    made.reference_key = std::to_string(cases.size());
    for (const std::string& kernel : kernels.empty() ? kernels_for(made.graph) : kernels) {
      cases.emplace_back(made).options = forcing(kernel);
    }
  }
  test::expect_all_match_reference(cases);
}

// A program with buffers of its own for the results.
class Runner {
 public:
  Runner(const Graph& graph, const std::string& kernel)
      : program(compile(graph, forcing(kernel))), workspace_(program) {
    for (const BufferSpec& spec : program.results()) {
      pointers_.push_back(outputs_.emplace_back(Device::Cuda, spec.bytes).data());
    }
  }

  void enqueue(const std::vector<cuda::DeviceBuffer>& inputs, void* stream) const {
    std::vector<const void*> pointers;
    for (const cuda::DeviceBuffer& input : inputs) pointers.push_back(input.data());
    program.run(pointers, pointers_, workspace_.context(stream));
  }

  std::vector<Tensor> results_of(const std::function<void()>& launch) {
    for (test::GuardedBuffer& output : outputs_) output.fill(kNan);
    launch();
    cuda::synchronize(nullptr);
    std::vector<Tensor> results;
    for (const BufferSpec& spec : program.results())
      results.push_back(spec.decode(outputs_[results.size()].read("out")));
    return results;
  }

  const Program program;

 private:
  Workspace workspace_;
  std::vector<test::GuardedBuffer> outputs_;
  std::vector<void*> pointers_;
};

std::vector<cuda::DeviceBuffer> buffers_for(const Graph& graph) {
  std::vector<cuda::DeviceBuffer> buffers;
  for (const TensorType& type : graph.parameter_types()) {
    const cuda::DeviceBuffer& buffer = buffers.emplace_back(type.elements() * bits_of(type.dtype) / 8);
    cuda::fill(buffer.data(), kNan, buffer.size());
  }
  return buffers;
}

TEST(GpuAttention, TypesAndHeadSizes) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(types_and_head_sizes());
}

TEST(GpuAttention, HeadRatiosAndTokens) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(head_ratios_and_tokens());
}

TEST(GpuAttention, PagesAndSlots) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(pages_and_slots());
}

TEST(GpuAttention, WindowsAndCaps) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(windows_and_caps());
}

TEST(GpuAttention, RaggedLengths) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(ragged_lengths());
}

TEST(GpuAttention, HostileInputs) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(hostile_inputs());
}

TEST(GpuAttention, OddHeadSizes) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(odd_head_sizes());
}

TEST(GpuAttention, LatentCaches) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(latent_caches());
}

TEST(GpuAttention, PaddingRingsAndSinks) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(padding_rings_and_sinks());
}

TEST(GpuAttention, PackedTokens) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(packed_tokens());
}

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

// In base 2 the scores are 2^25 and the next f32 above it, which is 4 more. No weight may overflow f16 at that rise.
TEST(GpuAttention, AHugeScoreRisesByOneStep) {
  SKIP_WITHOUT_GPU();
  constexpr int64_t kKeys = 65536, kHeadSize = 64;
  const TensorType cache{F16, {1, kKeys, 1, kHeadSize}};
  std::vector<Tensor> inputs{Tensor({F16, {1, 1, kHeadSize}}), Tensor(cache),
                             Tensor(cache, std::vector(cache.elements(), 3.0))};
  inputs[Query].set(0, 4096);
  inputs[Query].set(1, 4);
  for (int64_t key = 0; key < kKeys; ++key) {
    inputs[Keys].set(key * kHeadSize, 8192);
    inputs[Keys].set(key * kHeadSize + 1, key % 256 < 128 ? 0 : 1);
  }
  Graph graph;
  const Value query = graph.parameter(inputs[Query].type());
  const Value keys = graph.parameter(cache);
  graph.output(decode_attention(query, keys, graph.parameter(cache), {.scale = std::numbers::ln2}));
  for (const std::string& kernel : kernels_for(graph)) {
    EXPECT_THAT(test::values_of(compile(graph, forcing(kernel)).run(inputs)[0]), testing::Each(3)) << kernel;
  }
}

TEST(GpuAttention, LongSequences) {
  SKIP_WITHOUT_GPU();
  expect_every_kernel_right(
      {{.kv_heads = 1, .group = 2, .lengths = {131072}, .has_log_sum_exp = true},
       {.cache = E4M3, .kv_heads = 1, .group = 2, .lengths = {5, 131072}, .page_size = 64, .has_log_sum_exp = true}});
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

TEST(GpuAttention, ViewsAndNeighbours) {
  SKIP_WITHOUT_GPU();
  std::vector<test::Case> cases;
  for (test::Case made : views_and_neighbours()) {
    made.reference_key = made.name;
    for (const std::string& kernel : kernels_for(made.graph)) {
      Options& options = cases.emplace_back(made).options;
      options.device = Device::Cuda;
      options.kernel = kernel;
    }
  }
  test::expect_all_match_reference(cases);
}

TEST(GpuAttention, LengthsChangeBetweenReplays) {
  SKIP_WITHOUT_GPU();
  for (const DType cache : {BF16, E4M3}) {
    Problem problem{
        .cache = cache, .group = 4, .capacity = 2048, .page_size = 64, .pages = 96, .has_log_sum_exp = true};
    std::vector<test::Case> rounds;
    std::vector<std::vector<test::Expected>> expected;
    for (const std::vector<double>& lengths :
         {std::vector<double>{1, 1, 1}, {2048, 2048, 2048}, {0, 0, 0}, {7, 1900, 0}, {2000, 64, 65}}) {
      problem.lengths = lengths;
      const test::Case& round = rounds.emplace_back(case_of(problem));
      expected.push_back(test::expected_results(round.graph, round.inputs));
    }
    const std::vector<cuda::DeviceBuffer> inputs = buffers_for(rounds[0].graph);
    for (const std::string& kernel : kernels_for(rounds[0].graph)) {
      Runner runner(rounds[0].graph, kernel);
      const cuda::CapturedGraph replay([&](void* stream) { runner.enqueue(inputs, stream); });
      EXPECT_EQ(replay.nodes(), 1);
      for (std::size_t round = 0; round < rounds.size(); ++round) {
        for (std::size_t i = 0; i < inputs.size(); ++i) cuda::upload(inputs[i].data(), rounds[round].inputs[i].bytes());
        EXPECT_TRUE(test::matches(runner.results_of([&] { replay.launch(nullptr); }), expected[round]))
            << kernel << ": " << rounds[round].name;
      }
    }
  }
}

// The few pages of a small problem are spread over a huge cache, from its end down.
TEST(GpuAttention, CachesPastFourGibibytes) {
  SKIP_WITHOUT_GPU();
  constexpr int64_t kBytes = int64_t{9} << 29;
  for (Problem problem : {Problem{.lengths = {700, 130}, .page_size = 128},
                          Problem{.cache = E4M3, .lengths = {700, 130}, .page_size = 128, .layout = CacheLayout::HND},
                          Problem{.cache = E4M3, .lengths = {256, 9, 130, 77}, .has_slots = true}}) {
    test::Case small = case_of(problem);
    const std::vector<test::Expected> expected = test::expected_results(small.graph, small.inputs);
    const int64_t pages = small.inputs[Keys].type().shape[0];
    const int64_t page_bytes = std::ssize(small.inputs[Keys].bytes()) / pages;
    problem.pages = kBytes / page_bytes;
    const auto place_of = [&](int64_t page) {
      return problem.pages - 1 - page * page * (problem.pages / (pages * pages));
    };
    Tensor& table = small.inputs[Pages];
    for (int64_t i = 0; i < table.type().elements(); ++i) {
      const auto page = static_cast<int64_t>(table.at(i));
      if (page >= 0 && page < pages) table.set(i, static_cast<double>(place_of(page)));
    }

    const Graph graph = graph_of(problem);
    const std::vector<cuda::DeviceBuffer> inputs = buffers_for(graph);
    for (const Parameter i : {Query, Lengths, Pages}) cuda::upload(inputs[i].data(), small.inputs[i].bytes());
    for (const Parameter i : {Keys, Values}) {
      for (int64_t page = 0; page < pages; ++page) {
        cuda::upload(inputs[i].data() + place_of(page) * page_bytes,
                     small.inputs[i].bytes().subspan(page * page_bytes, page_bytes));
      }
    }
    for (const std::string& kernel : kernels_for(graph)) {
      Runner runner(graph, kernel);
      EXPECT_TRUE(test::matches(runner.results_of([&] { runner.enqueue(inputs, nullptr); }), expected))
          << kernel << ": " << small.name;
    }
  }
}

TEST(Attention, CompilesForEveryGpuWithoutSpills) {
  if (const auto nvrtc = cuda::library_info().at(1); !nvrtc.problem.empty()) GTEST_SKIP() << nvrtc.problem;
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
