// Random graphs on every back end. scripts/stress.sh shares a long range of seeds out among processes, and sums up the
// line that is printed for each.

#include <gmock/gmock.h>

#include <iostream>
#include <set>

#include "fusemm/ops.h"
#include "fusemm/program.h"
#include "ir/public.h"
#include "support/text.h"
#include "tests/random/programs.h"
#include "tests/support/expected.h"
#include "tests/support/gpu.h"
#include "tests/support/kernel_parts.h"
#include "tests/support/seeds.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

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

TEST(RandomGraphs, ReachEveryPartOfEveryKernel) {
  std::set<std::string> covered{"tiled+pieces"};  // One tile of one format, which takes thousands of forms to meet.
  for (int form = 0; form < 3000 && !parts_missing_from(covered).empty(); ++form) {
    for (const Case& each : programs_of(form * kSeedsPerForm, "sm_90")) covered.merge(parts_of(*lowering_of(each)));
  }
  EXPECT_THAT(parts_missing_from(covered), testing::IsEmpty());
  EXPECT_THAT(covered, testing::IsSupersetOf(vendors()));
}

TEST(RandomGraphs, KernelsCompile) {
  SKIP_WITHOUT_NVRTC();
  for (const int seed : seeds(1)) {
    const Case each = programs_of(seed, "sm_90")[0];
    EXPECT_EQ(error_of([&] { precompile(each.graph, each.options); }), "no error") << each.name;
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
  for (const int seed : seeds(48 * kSeedsPerForm, kSeedsPerForm)) {
    std::vector<Case> cases = programs_of(seed, "");
    if (overflows_f16(ir_of(cases[0].graph))) {
      std::cout << format("seed {} skipped", seed) << std::endl;
      continue;
    }
    // A library may turn down at loading what its documented rules allow.
    std::erase_if(cases, [](const Case& each) {
      return each.options.backend != "native" && is_refusal(error_of([&] { compile(each.graph, each.options); }));
    });
    std::set<std::string> covered;
    for (const Case& each : cases) {
      covered.merge(parts_of(*lowering_of(each)));
      if (each.options.batch_invariant) covered.insert("batch-invariant");
    }
    const int failures = result.total_part_count();
    expect_all_match_reference(cases);
    const bool holds = result.total_part_count() == failures;
    std::cout << format("seed {} {} {}", seed, holds ? "passed" : "failed", join(covered, " ")) << std::endl;
    ASSERT_EQ(error_of([] { cuda::synchronize(nullptr); }), "no error") << "the GPU faulted at seed " << seed;
  }
}

}  // namespace
}  // namespace fusemm::test
