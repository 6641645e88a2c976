#include "compiler/tuning/tuner.h"

#include <cstring>

#include "compiler/explain/explain.h"
#include "compiler/tuning/sample.h"
#include "cuda/stream.h"
#include "fusemm/experts.h"
#include "ir/public.h"
#include "support/files.h"
#include "support/text.h"
#include "tests/compiler/fixtures.h"

namespace fusemm::compiler {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// The tuner runs here on the CPU, against a clock that the candidates set.
double clock_us = 0;

double fake_timer(const std::function<void(int, void*)>& enqueue, int launches, int /*repeats*/) {
  enqueue(launches - 1, nullptr);
  return clock_us;
}

/// Changes the first output after it was computed. `before` is what it held until then.
using Fault = std::function<void(std::span<std::byte> output, std::span<const std::byte> before, void* state)>;

plan::Candidate timed(const plan::Request& request, std::string kernel, double us, const Fault& fault = {}) {
  plan::Candidate candidate = renamed(request, std::move(kernel), 1);
  const plan::BufferId id = Task{request.step}.expression().stores[0].access.buffer;
  const plan::Launcher launcher = [=, right = candidate.load(),
                                   bytes = request.buffers[id].bytes](const plan::Bindings& bindings) {
    const std::span output(static_cast<std::byte*>(bindings.buffers[id]), bytes);
    const std::vector<std::byte> before(output.begin(), output.end());
    right(bindings);
    if (fault) fault(output, before, bindings.state);
    clock_us = us;
  };
  candidate.load = [launcher] { return launcher; };
  candidate.state_bytes = 4;
  return candidate;
}

void skip_last_element(std::span<std::byte> output, std::span<const std::byte> before, void* /*state*/) {
  std::ranges::copy(before.last(2), output.last(2).begin());
}
void zero_the_end(std::span<std::byte> output, std::span<const std::byte> /*before*/, void* /*state*/) {
  std::ranges::fill(output.last(128), std::byte{});
}
void zero_the_start(std::span<std::byte> output, std::span<const std::byte> /*before*/, void* /*state*/) {
  std::ranges::fill(output.first(128), std::byte{});
}
void write_past_the_end(std::span<std::byte> output, std::span<const std::byte> /*before*/, void* /*state*/) {
  std::memset(output.data() + output.size(), 0, 2);
}
void dirty_state(std::span<std::byte> /*output*/, std::span<const std::byte> /*before*/, void* state) {
  std::memset(state, 1, 4);
}

plan::Offer honest(const plan::Request& r) {
  return {{timed(r, "usual", 9), timed(r, "best", 5), timed(r, "slow", 20)}};
}

plan::Offer cheating(const plan::Request& r) {
  plan::Candidate absent = timed(r, "absent", 1);
  absent.load = []() -> plan::Launcher { fail("no such engine"); };
  return {{timed(r, "skips", 1, skip_last_element), timed(r, "zeroes", 1, zero_the_end),
           timed(r, "overruns", 1, write_past_the_end), timed(r, "dirties", 1, dirty_state), absent}};
}

plan::Offer wrong(const plan::Request& r) { return {{timed(r, "wrong", 1, zero_the_start)}}; }

std::vector<std::string> failures_of(const TuningReport::Step& step) {
  std::vector<std::string> failures;
  for (const TuningReport::Candidate& candidate : step.candidates) failures.push_back(candidate.failure);
  return failures;
}

class Tuning : public testing::Test {
 protected:
  static TuningReport tuned(const Graph& graph, std::vector<Backend> backends, const Options& options = {},
                            const TuneOptions& tune_options = {}) {
    return tune_on(cpu_with(std::move(backends)), fake_timer, ir_of(graph), options, tune_options);
  }

  const PrivateTuningFile file;
};

TEST_F(Tuning, FastestRightCandidateWinsAndIsRecorded) {
  const Graph graph = dense_layer(16, 64, 32);
  const std::vector<Backend> backends{{"honest", honest}, {"cheating", cheating}};
  Progress last;
  const TuningReport report = tuned(graph, backends, {}, {.progress = [&](const Progress& now) { last = now; }});
  const TuningReport::Step& step = report.steps.at(0);
  EXPECT_THAT(failures_of(step), ElementsAre("", "", "", HasSubstr("unwritten"), HasSubstr("relative error"),
                                             HasSubstr("stray"), HasSubstr("state"), "no such engine"));
  EXPECT_EQ(step.winner, 1);
  EXPECT_EQ(step.untuned, 0);
  EXPECT_THAT(report.warnings, IsEmpty());
  EXPECT_EQ(report.file, file.path());
  EXPECT_EQ(last.activity, "timing step 1 of 1");
  EXPECT_EQ(last.done, last.total);
  EXPECT_THAT(report.text(), HasSubstr("   5.00 us  winner  honest: best\n"
                                       "   9.00 us   1.80x  honest: usual  (the cost model's choice)\n"));
  EXPECT_THAT(report.json(), HasSubstr("\"winner\": 1"));
  EXPECT_EQ(explanation_of(lower(ir_of(graph), {}, cpu_with(backends))).steps[0].kernel, "best");
}

TEST_F(Tuning, LargeStepIsCheckedAgainstACandidateThatAgreesWithTheSample) {
  const Graph graph = dense_layer(2, 4096, 4096);
  ASSERT_FALSE(Sample(lower(ir_of(graph), {}, cpu_with({{"honest", honest}})).jobs[0].task).is_whole());
  const plan::Backend mixed = [](const plan::Request& r) -> plan::Offer {
    return {{timed(r, "wrong in the sample", 1, zero_the_start), timed(r, "right", 5),
             timed(r, "wrong outside it", 1, zero_the_end)}};
  };
  const TuningReport::Step step = tuned(graph, {{"mixed", mixed}}).steps.at(0);
  EXPECT_THAT(failures_of(step), ElementsAre(HasSubstr("elements 0 to"), "", HasSubstr("elements 7168 to")));
  EXPECT_EQ(step.winner, 1);
}

TEST_F(Tuning, SampleLeavesAnAmaxOfTheWholeToTheTrustedCandidate) {
  const plan::Backend one = [](const plan::Request& r) -> plan::Offer { return {{timed(r, "right", 5)}}; };
  const TuningReport report = tuned(fp8_layer(1024, 2048, 16), {{"one", one}}, {.constants = {1}});
  EXPECT_THAT(failures_of(report.steps.at(0)), ElementsAre(""));
  EXPECT_THAT(report.warnings, IsEmpty());
}

TEST_F(Tuning, GroupedMatmulsGetCountsThatUseTheirRows) {
  const auto graph_of = [](bool masked, int64_t m) {
    Graph graph;
    const Value x = graph.parameter({DType::BF16, masked ? Shape{4, m, 512} : Shape{m, 512}});
    const Value w = graph.parameter({DType::BF16, {4, 1024, 512}});
    graph.output((masked ? masked_dense : grouped_dense)(x, w, -graph.parameter({DType::S32, {4}}), {}));
    return graph;
  };
  const plan::Backend one = [](const plan::Request& r) -> plan::Offer { return {{timed(r, "right", 5)}}; };
  for (const Graph& graph : {graph_of(true, 9), graph_of(true, 100), graph_of(false, 9), graph_of(false, 400)}) {
    const TuningReport report = tuned(graph, {{"one", one}});
    EXPECT_THAT(failures_of(report.steps.at(1)), ElementsAre(""));
    EXPECT_THAT(report.warnings, IsEmpty());
  }
}

TEST_F(Tuning, LaterStepsRunOnWhatEarlierOnesLeave) {
  const TuningReport report = tuned(softmax_layer(8, 64, 32), {{"honest", honest}}, {.constants = {1}});
  ASSERT_EQ(report.steps.size(), 2);
  EXPECT_EQ(report.steps[1].kind, "map");
  EXPECT_THAT(report.warnings, IsEmpty());
  EXPECT_EQ(read_records(file.path())->size(), 2);
}

TEST_F(Tuning, RepeatedLayersAreTunedOnce) { EXPECT_EQ(tuned(chain(8, 50), {{"honest", honest}}).steps.size(), 1); }

TEST_F(Tuning, NothingIsRecordedWhenAllFailOrAKernelIsForced) {
  const TuningReport report = tuned(dense_layer(16, 64, 32), {{"wrong", wrong}});
  EXPECT_EQ(report.steps.at(0).winner, std::nullopt);
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("every candidate")));
  EXPECT_EQ(tuned(dense_layer(16, 64, 32), {{"honest", honest}}, {.kernel = "slow"}).file, "");
  EXPECT_EQ(tuned(dense_layer(16, 64, 32), {{"honest", honest}}, {}, {.record = false}).file, "");
  EXPECT_THAT(*read_records(file.path()), IsEmpty());
}

TEST_F(Tuning, DamagedFileCostsOnlyTheRecord) {
  write_file_atomically(file.path(), "{");
  const TuningReport report = tuned(dense_layer(16, 64, 32), {{"honest", honest}});
  EXPECT_EQ(report.steps.at(0).winner, 1);
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("is damaged")));
  EXPECT_EQ(read_file(file.path()), "{");
}

TEST_F(Tuning, NeedsAGpu) {
  EXPECT_THAT([] { tune(dense_layer(4, 8, 8), {.device = Device::Cpu}); }, FailsWith("tuning needs a GPU"));
}

using GpuTuning = Tuning;

TEST_F(GpuTuning, EveryKernelIsRightAndTheWinnerIsUsed) {
  SKIP_WITHOUT_GPU();
  const Graph graph = fp8_layer(5, 128, 256);
  const Options options{.constants = {1}};
  const TuningReport report = tune(graph, options);
  SCOPED_TRACE(report.text());
  EXPECT_THAT(report.warnings, IsEmpty());
  const TuningReport::Step& step = report.steps.at(0);
  for (const TuningReport::Candidate& candidate : step.candidates) {
    if (candidate.backend != "native") continue;
    EXPECT_EQ(candidate.failure, "") << candidate.kernel;
    EXPECT_GT(candidate.us, 0) << candidate.kernel;
  }
  ASSERT_TRUE(step.winner);

  const Program program = compile(graph, options);
  EXPECT_TRUE(program.explanation().steps[0].tuned);
  EXPECT_EQ(program.explanation().steps[0].kernel, step.candidates[*step.winner].kernel);
  const std::vector<Tensor> inputs = random_inputs(graph);
  expect_right(graph, inputs, program.run(inputs));
}

TEST_F(GpuTuning, IsRefusedDuringACapture) {
  SKIP_WITHOUT_GPU();
  const cuda::CapturedGraph captured([](void* stream) {
    EXPECT_THAT([&] { tune(dense_layer(4, 8, 8), {}, TuneOptions{.stream = stream}); }, FailsWith("being captured"));
  });
  EXPECT_EQ(captured.nodes(), 0);
}

}  // namespace
}  // namespace fusemm::compiler
