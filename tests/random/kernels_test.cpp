// Random graphs on every back end. scripts/stress.sh shares a long range of seeds out among processes, and sums up the
// line that is printed for each.

#include <algorithm>
#include <iostream>
#include <map>
#include <set>

#include "compiler/lowering.h"
#include "fusemm/ops.h"
#include "fusemm/program.h"
#include "ir/public.h"
#include "support/text.h"
#include "tests/passes/random_graph.h"
#include "tests/passes/random_layer.h"
#include "tests/support/expected.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"
#include "tests/support/seeds.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

/// Any other error is a fault.
bool is_refusal(std::string_view message) { return message.starts_with("cannot run the matmul"); }

/// Nothing if the forced back end or kernel refuses a matmul.
std::optional<compiler::Lowering> lowering_of(const Case& each) {
  try {
    return compiler::lower(ir_of(each.graph), each.options, compiler::platform_to_plan_for(each.options));
  } catch (const Error& error) {
    if (!is_refusal(error.what())) throw;
    return std::nullopt;
  }
}

/// The libraries that this build has and this machine can open.
std::vector<std::string> vendors() {
  Graph graph;
  const Value x = graph.parameter({DType::BF16, {64, 64}});
  graph.output(matmul(x, x));
  std::vector<std::string> names{"cublaslt", "cudnn"};
  std::erase_if(names, [&](const std::string& name) {
    return !lowering_of({.graph = graph, .options = {.target = "sm_90", .backend = name}});
  });
  return names;
}

const compiler::Job* first_matmul(const compiler::Lowering& lowering) {
  const auto found = std::ranges::find_if(lowering.jobs, [](const auto& job) { return job.task.matmul() != nullptr; });
  return found == lowering.jobs.end() ? nullptr : &*found;
}

/// Any of the kernels on offer, so that the cost model has no say in what is tested.
Case with_any_kernel(const Case& native, int seed) {
  const std::optional<compiler::Lowering> lowering = lowering_of(native);
  const compiler::Job* found = lowering ? first_matmul(*lowering) : nullptr;
  if (found == nullptr) return native;
  std::string_view kind = std::array{"tiled", "streamed", "tiled", "streamed", "portable"}[seed % 5];
  if (kind != "portable" && !lowering->platform.target.is_hopper()) kind = "mma";
  std::vector<std::string> kernels;
  for (const compiler::Contender& each : found->choice.contenders()) {
    if (each.candidate.kernel.starts_with(kind)) kernels.push_back(each.candidate.kernel);
  }
  if (kernels.empty()) return native;
  Case forced = native;
  forced.options.kernel = kernels[seed / 10 % kernels.size()];
  return lowering_of(forced) ? forced : native;
}

/// Even seeds are layers, and odd ones any graph. The native back end comes first, then the others that offer a kernel.
std::vector<Case> cases_of(int seed, const std::string& target) {
  const RandomLayer layer = seed % 2 == 0 ? random_layer(seed) : RandomLayer{graph_from(random_graph(seed))};
  Case each{
      .name = format("seed {}", seed),
      .graph = layer.graph,
      .options = {.target = target, .constants = layer.constants, .backend = "native", .use_tuning_records = false}};
  std::vector cases{with_any_kernel(each, seed)};
  for (const char* backend : {"cublaslt", "cudnn"}) {
    each.options.backend = backend;
    if (const auto lowering = lowering_of(each); lowering && first_matmul(*lowering) != nullptr) cases.push_back(each);
  }
  return cases;
}

/// Such as "map", "cudnn", "tiled" and "tiled+int4".
void add_coverage(const Case& each, std::set<std::string>& covered) {
  const compiler::Lowering lowering = lowering_of(each).value();
  for (const compiler::Call& step : lowering.steps) {
    const compiler::Job& job = lowering.jobs[step.job];
    const auto& [backend, candidate] = job.choice.best();
    const std::string kind = backend == "native" ? candidate.kernel.substr(0, candidate.kernel.find(' ')) : backend;
    covered.insert(kind);
    const plan::Matmul* matmul = job.task.matmul();
    if (matmul == nullptr || (kind != "tiled" && kind != "streamed" && kind != "mma")) continue;
    if (ir::is_int4(matmul->b.data.dtype)) covered.insert(kind + "+int4");
    if (ir::is_fp8(matmul->b.data.dtype) && matmul->b.scale) covered.insert(kind + "+blocks");
    if (matmul->expert_rows) covered.insert(kind + "+groups");
    if (matmul->paired_b) covered.insert(kind + "+gated");
  }
}

TEST(RandomGraphs, ReachEveryKernel) {
  std::set<std::string> covered;
  std::map<std::string, int> counts;
  for (int seed = 0; seed < 150; ++seed) {
    for (const Case& each : cases_of(seed, "sm_90")) {
      add_coverage(each, covered);
      ++counts[each.options.backend];
    }
  }
  for (int seed = 0; seed < 150; seed += 2) add_coverage(cases_of(seed, "sm_89")[0], covered);
  for (const std::string& vendor : vendors()) EXPECT_GE(counts[vendor], 5) << vendor;
  for (const char* kernel :
       {"map", "portable", "tiled+int4", "tiled+blocks", "tiled+groups", "tiled+gated", "streamed+int4",
        "streamed+blocks", "streamed+gated", "mma+int4", "mma+blocks", "mma+groups", "mma+gated"}) {
    EXPECT_TRUE(covered.contains(kernel)) << kernel;
  }
}

// A zero point cannot wait until after the sum, as a scale can, so the operand is rounded on its way in.
TEST(RandomGraphs, MayRoundFp8ToHalfWithAZeroPointButNotWithAScale) {
  for (const bool has_zero_point : {true, false}) {
    Graph graph;
    const Value x = graph.parameter({DType::BF16, {4, 6}});
    const Value codes = convert(graph.parameter({DType::E4M3, {8, 6}}), DType::F32);
    const Value scalar = graph.parameter({DType::F32, {}});
    const Value weight = has_zero_point ? codes - scalar : codes * scalar;
    const MatmulOptions options{.transpose_b = true, .result_type = DType::F32};
    graph.output(matmul(x, weight, options));
    graph.output(matmul(x, convert(weight, DType::BF16), options));
    const std::vector<Expected> expected = expected_results(graph, random_inputs(graph));
    EXPECT_EQ(static_cast<bool>(matches(expected[1].value, expected[0])), has_zero_point);
  }
}

TEST(GpuRandomGraphs, EveryBackEndAgreesWithTheReference) {
  SKIP_WITHOUT_GPU();
  const testing::TestResult& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
  const std::vector<int> all = seeds(48);
  std::map<std::string, int> counts;
  for (const int seed : all) {
    std::vector<Case> cases = cases_of(seed, "");
    if (overflows_f16(ir_of(cases[0].graph))) {
      std::cout << format("seed {} skipped", seed) << std::endl;
      continue;
    }
    // A library may turn down at loading what its documented rules allow.
    std::erase_if(cases, [](const Case& each) {
      return each.options.backend != "native" && is_refusal(error_of([&] { compile(each.graph, each.options); }));
    });
    std::set<std::string> covered;
    for (Case& each : cases) {
      each.reference_key = each.name;
      ++counts[each.options.backend];
      add_coverage(each, covered);
    }
    const int failures = result.total_part_count();
    expect_all_match_reference(cases);
    const bool holds = result.total_part_count() == failures;
    std::cout << format("seed {} {} {}", seed, holds ? "passed" : "failed", join(covered, " ")) << std::endl;
    ASSERT_EQ(error_of([] { cuda::synchronize(nullptr); }), "no error") << "the GPU faulted at seed " << seed;
  }
  for (const std::string& vendor : vendors()) EXPECT_GE(counts[vendor], std::ssize(all) / 48) << vendor;
}

}  // namespace
}  // namespace fusemm::test
