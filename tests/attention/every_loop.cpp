#include "tests/attention/every_loop.h"

#include <gmock/gmock.h>

#include <numbers>

#include "cuda/stream.h"
#include "fusemm/program.h"
#include "tests/support/expected.h"
#include "tests/support/gpu.h"
#include "tests/support/guarded.h"
#include "tests/support/seeds.h"
#include "tests/support/tensors.h"

namespace fusemm::attention_test {
namespace {

constexpr std::byte kNan{0xff};

void expect_right_on(const std::vector<Problem>& problems,
                     const std::function<std::vector<std::string>(const Graph&)>& kernels_for) {
  std::vector<test::Case> cases;
  for (const Problem& problem : problems) {
    test::Case made = case_of(problem);
    made.reference_key = std::to_string(cases.size());
    for (const std::string& kernel : kernels_for(made.graph)) cases.emplace_back(made).options = forcing(kernel);
  }
  testing::Test::RecordProperty("cases", std::to_string(cases.size()));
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

}  // namespace

Options forcing(const std::string& kernel) {
  return {.device = Device::Cuda, .kernel = kernel, .use_tuning_records = false};
}

void expect_every_kernel_right(const std::vector<Problem>& problems, const std::vector<std::string>& kernels) {
  expect_right_on(problems, [&](const Graph&) { return kernels; });
}

void GpuEveryLoop::SetUp() {
  SKIP_WITHOUT_GPU();
  if (GetParam().set_up) setting_ = GetParam().set_up();
}

std::vector<std::string> GpuEveryLoop::kernels_for(const Graph& graph) {
  std::vector<std::string> kernels = GetParam().kernels;
  std::erase_if(kernels, [&](const std::string& kernel) {
    return test::error_of([&] { explain(graph, forcing(kernel)); }) != "no error";
  });
  EXPECT_THAT(kernels, testing::Not(testing::IsEmpty()));
  return kernels;
}

void GpuEveryLoop::expect_right(const std::vector<Problem>& problems) { expect_right_on(problems, kernels_for); }

TEST_P(GpuEveryLoop, TypesAndHeadSizes) { expect_right(types_and_head_sizes()); }

TEST_P(GpuEveryLoop, HeadRatiosAndTokens) { expect_right(head_ratios_and_tokens()); }

TEST_P(GpuEveryLoop, PagesAndSlots) { expect_right(pages_and_slots()); }

TEST_P(GpuEveryLoop, WindowsAndCaps) { expect_right(windows_and_caps()); }

TEST_P(GpuEveryLoop, RaggedLengths) { expect_right(ragged_lengths()); }

TEST_P(GpuEveryLoop, HostileInputs) { expect_right(hostile_inputs()); }

TEST_P(GpuEveryLoop, OddHeadSizes) { expect_right(odd_head_sizes()); }

TEST_P(GpuEveryLoop, LatentCaches) { expect_right(latent_caches()); }

TEST_P(GpuEveryLoop, PaddingRingsAndSinks) { expect_right(padding_rings_and_sinks()); }

TEST_P(GpuEveryLoop, PackedTokens) { expect_right(packed_tokens()); }

// In base 2 the scores are 2^25 and the next f32 above it, which is 4 more. No weight may overflow f16 at that rise.
TEST_P(GpuEveryLoop, AHugeScoreRisesByOneStep) {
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

TEST_P(GpuEveryLoop, LongSequences) {
  expect_right(
      {{.kv_heads = 1, .group = 2, .lengths = {131072}, .has_log_sum_exp = true},
       {.cache = E4M3, .kv_heads = 1, .group = 2, .lengths = {5, 131072}, .page_size = 64, .has_log_sum_exp = true}});
}

TEST_P(GpuEveryLoop, ViewsAndNeighbours) {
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

TEST_P(GpuEveryLoop, LengthsChangeBetweenReplays) {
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
TEST_P(GpuEveryLoop, CachesPastFourGibibytes) {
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

TEST_P(GpuEveryLoop, RandomProblems) {
  std::vector<Problem> problems;
  for (const int seed : test::seeds(16)) problems.push_back(random_problem(seed));
  expect_right(problems);
}

// A launch starts beside the one before it, and competes with it for the SMs.
TEST_P(GpuEveryLoop, LaunchesOverlap) {
  const test::Case made = case_of({.lengths = {2000, 0, 900, 130}, .page_size = 64});
  const std::vector<test::Expected> expected = test::expected_results(made.graph, made.inputs);
  const std::vector<cuda::DeviceBuffer> inputs = buffers_for(made.graph);
  for (std::size_t i = 0; i < inputs.size(); ++i) cuda::upload(inputs[i].data(), made.inputs[i].bytes());
  for (const std::string& kernel : kernels_for(made.graph)) {
    Runner runner(made.graph, kernel);
    const auto burst = [&] {
      for (int run = 0; run < 50; ++run) runner.enqueue(inputs, nullptr);
    };
    EXPECT_TRUE(test::matches(runner.results_of(burst), expected)) << kernel;
  }
}

}  // namespace fusemm::attention_test
