#include "compiler/records.h"

#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "backends/cpu/backend.h"
#include "compiler/explain/explain.h"
#include "compiler/fusion_options.h"
#include "fusemm/tune.h"
#include "ir/public.h"
#include "passes/fuse.h"
#include "passes/simplify/simplify.h"
#include "support/files.h"
#include "support/text.h"
#include "tests/compiler/fixtures.h"

namespace fusemm::compiler {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kGoldenFile = "tests/compiler/tuning_v1.json";

RecordKey key_of_last_step(const Graph& graph, std::vector<int> constants = {}) {
  const plan::Target target = plan::target_named("sm_90");
  const plan::Plan plan =
      passes::fuse(passes::simplify(ir_of(graph)), fusion_options(target, {.constants = std::move(constants)}));
  std::vector<plan::BufferId> ids;
  return record_key(isolate(plan.steps.back(), plan, ids), target);
}

/// Scales per 1x128 activations, stored with M innermost, and per 128x128 weights.
Graph block_scaled_layer(int64_t m) {
  Graph graph;
  const auto dequantized = [&](int64_t rows, int64_t block_rows, const Layout& scale_layout) {
    const Value codes = convert(graph.parameter({DType::E4M3, {rows, 512}}), DType::F32);
    const Value scales = graph.parameter({DType::F32, {rows / block_rows, 4}}, scale_layout);
    return codes * reshape(broadcast_in_dim(scales, {rows / block_rows, block_rows, 4, 128}, {0, 2}), {rows, 512});
  };
  const Value x = dequantized(m, 1, {.strides = {1, m}});
  graph.output(convert(project(x, dequantized(256, 128, {}), Precision::Fast), DType::BF16));
  return graph;
}

TEST(Signature, IsTheSameForEveryTokenCount) {
  for (const int64_t m : {1, 3, 4095}) {
    EXPECT_EQ(key_of_last_step(dense_layer(m, 64, 64)).signature, key_of_last_step(dense_layer(16, 64, 64)).signature);
    EXPECT_EQ(key_of_last_step(fp8_layer(m, 64, 64), {1}).signature,
              key_of_last_step(fp8_layer(16, 64, 64), {1}).signature);
    EXPECT_EQ(key_of_last_step(block_scaled_layer(m)).signature, key_of_last_step(block_scaled_layer(16)).signature);
  }
}

// If this fails, users' tuning files have stopped matching. Mend the signature, not the file.
TEST(Signature, MatchesTheFileOfTheFirstRelease) {
  const std::vector<RecordKey> keys{
      key_of_last_step(dense_layer(16, 64, 64)),
      key_of_last_step(dense_layer(16, 64, 64), {1}),
      key_of_last_step(dense_layer(16, 64, 64, {.strides = {67, 1}})),
      key_of_last_step(dense_layer(16, 64, 64, {}, {.strides = {128, 2}})),
      key_of_last_step(fp8_layer(100, 128, 256), {1}),
      key_of_last_step(block_scaled_layer(5000)),
      key_of_last_step(softmax_layer(3, 1000, 64)),
  };
  const Records golden = *read_records(kGoldenFile);
  EXPECT_EQ(std::set(keys.begin(), keys.end()).size(), golden.size());
  for (const RecordKey& key : keys) {
    EXPECT_TRUE(golden.contains(key)) << key.gpu << "|" << key.signature << "|" << key.bucket;
  }
}

class TuningFile : public testing::Test {
 protected:
  static Records one_record(int number) {
    return {{{"card", format("signature {}", number), 8}, {"native", "tiled", 1}}};
  }

  static plan::Offer two_kernels(const plan::Request& request) {
    return {{renamed(request, "usual", 1), renamed(request, "surprising", 2)}};
  }

  static Explanation explained(int64_t m, const Options& options = {}) {
    return explanation_of(lower(ir_of(dense_layer(m, 8, 8)), options, cpu_with({{"ours", two_kernels}})));
  }

  void record(int64_t m, const Record& winner) const {
    const Lowering lowering = lower(ir_of(dense_layer(m, 8, 8)), {}, cpu_with({{"cpu", cpu::offer}}));
    add_records(file.path(), {{record_key(lowering.jobs[0].task, {}), winner}});
  }

  const PrivateTuningFile file;
};

TEST_F(TuningFile, IsWrittenAsTheFirstReleaseWroteIt) {
  add_records(file.path(), *read_records(kGoldenFile));
  EXPECT_EQ(read_file(file.path()), read_file(kGoldenFile));
}

TEST_F(TuningFile, RecordServesItsBucket) {
  record(12, {"ours", "surprising", 1});
  EXPECT_EQ(explained(16).steps[0].kernel, "surprising");
  EXPECT_TRUE(explained(16).steps[0].tuned);
  EXPECT_EQ(explained(17).steps[0].kernel, "usual");
  EXPECT_EQ(explained(16, {.use_tuning_records = false}).steps[0].kernel, "usual");
  EXPECT_EQ(explained(16, {.kernel = "usual"}).steps[0].kernel, "usual");
}

TEST_F(TuningFile, NewerRecordWinsAndOneNotOnOfferIsIgnored) {
  record(12, {"ours", "surprising", 1});
  record(12, {"ours", "retired", 2});
  EXPECT_EQ(read_records(file.path())->size(), 1);
  EXPECT_EQ(explained(16).steps[0].kernel, "usual");
  EXPECT_FALSE(explained(16).steps[0].tuned);
}

// The tuner tries other swizzle limits and rings only for the cost model's choice, which changes with M and with
// releases.
TEST_F(TuningFile, RecordHoldsWhateverTheCostModelPutsFirst) {
  const Graph graph = dense_layer(1000, 4096, 4096);
  const auto kernel = [&](const std::string& forced = "") {
    return explain(graph, {.target = "sm_90", .kernel = forced}).steps.back().kernel;
  };
  const std::string stem = "tiled 128x64x128 warpgroups=2 transpose=off cluster=1x2 ";
  const std::string unlisted = stem + "swizzle=1 stages=3";
  EXPECT_EQ(kernel(unlisted), unlisted);
  EXPECT_EQ(kernel(stem + "swizzle=4"), stem + "swizzle=4 stages=4");
  add_records(file.path(), {{key_of_last_step(graph), {"native", unlisted, 1}}});
  EXPECT_EQ(kernel(), unlisted);
  EXPECT_THAT(kernel("portable"), testing::StartsWith("portable"));
  for (const char* end : {"swizzle=0 stages=3", "swizzle=-8 stages=3", "swizzle=8 stages=2", "swizzle=8 stages=24",
                          "swizzle=8 stages=-65537", "swizzle=4"}) {
    add_records(file.path(), {{key_of_last_step(graph), {"native", stem + end, 1}}});
    EXPECT_THAT(kernel(), testing::Not(testing::StartsWith(stem))) << end;
  }
}

TEST_F(TuningFile, DamageIsReportedAndLeftInPlace) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"version": 1, "records": [{"card": "H1)", "is damaged"},
      {R"({"version": 1, "records": [{"card": 5, "bucket": 8}]})", "is damaged"},
      {R"({"version": 1, "records": {}})", "is damaged"},
      {R"({"version": 1, "records": [7]})", "is damaged"},
      {R"({"version": 1e999})", "is damaged"},
      {"[]", "is damaged"},
      {std::string("\0\xff", 2), "is damaged"},
      {std::string(100'000, '['), "nests too deeply"},
      {R"({"version": 2, "cards": {}})", "has version 2"},
  };
  for (const auto& [text, complaint] : cases) {
    write_file_atomically(file.path(), text);
    const Explanation explanation = explained(16);
    EXPECT_EQ(explanation.steps[0].kernel, "usual");
    EXPECT_THAT(explanation.warnings, ElementsAre(testing::AllOf(HasSubstr(complaint), HasSubstr(file.path()))));
    EXPECT_THAT([&] { add_records(file.path(), one_record(0)); }, FailsWith(complaint));
    EXPECT_EQ(read_file(file.path()), text);
  }
}

TEST_F(TuningFile, FolderOrPipeInItsPlaceIsReported) {
  EXPECT_THAT([&] { read_records(file.folder()); }, FailsWith("not a regular file"));
  ASSERT_EQ(mkfifo(file.path().c_str(), 0600), 0);
  EXPECT_THAT([&] { add_records(file.path(), one_record(0)); }, FailsWith("not a regular file"));
}

TEST_F(TuningFile, MissingFoldersAreMadeAndAnEmptyFileIsNoDamage) {
  add_records(file.folder() + "/a/b/tuning.json", one_record(0));
  EXPECT_EQ(read_records(file.folder() + "/a/b/tuning.json")->size(), 1);
  write_file_atomically(file.path(), "");
  EXPECT_TRUE(explained(16).warnings.empty());
  EXPECT_EQ(tuning_file(), file.path());
}

TEST_F(TuningFile, ProcessesAndThreadsLoseNoRecord) {
  constexpr int kWriters = 4;
  constexpr int kEach = 5;
  const auto write = [&](int writer) {
    for (int i = 0; i < kEach; ++i) {
      add_records(file.path(), one_record(writer * kEach + i));
      read_records(file.path());  // Throws if it sees half a file.
    }
  };
  std::vector<pid_t> children;
  for (int writer = 0; writer < kWriters; ++writer) {
    if (children.emplace_back(fork()) != 0) continue;
    _exit(testing::Value([&] { write(writer); }, testing::Throws<Error>()) ? 1 : 0);
  }
  {
    std::vector<std::jthread> threads;
    for (int writer = 0; writer < kWriters; ++writer) threads.emplace_back(write, kWriters + writer);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(read_records(file.path())->size(), 2 * kWriters * kEach);
}

}  // namespace
}  // namespace fusemm::compiler
