// The model must catch faults that are planted in the attention kernel.

#include <gmock/gmock.h>

#include <cstdlib>
#include <iostream>

#include "fusemm/program.h"
#include "support/text.h"
#include "tests/attention/every_loop.h"
#include "tests/support/expected.h"
#include "tests/support/gpu.h"
#include "tests/support/tensors.h"
#include "tests/tcgen05/modelled.h"

namespace fusemm::tcgen05_test {
namespace {

constexpr const char* kLayout = "kernels/common/tcgen05_layout.cuh";
constexpr const char* kLoop = "kernels/attention/tcgen05/mainloop.cuh";
constexpr const char* kAccumulators = "kernels/attention/tcgen05/accumulators.cuh";
constexpr const char* kWrong = "the result is wrong";

struct Fault {
  const char* name;
  int m;
  Edit edit;
  const char* complaint;  ///< A regular expression. Of two accesses that race, whichever is later traps.

  friend std::ostream& operator<<(std::ostream& out, const Fault& fault) { return out << fault.name; }
};

std::vector<Fault> faults() {
  return {
      {"IllegalShape", 64, {kLayout, "M / 16 << 24", "48 / 16 << 24"}, "an illegal shape"},
      {"HoppersDescriptor", 128, {kLayout, "kVersion = 1", "kVersion = 0"}, "fixed bits in a matrix descriptor"},
      {"OtherSwizzle", 128, {kLayout, "kSwizzle128 = 2", "kSwizzle128 = 4"}, "a misaligned swizzle pattern"},
      {"ValuesNotTransposed",
       128,
       {kLayout, "static_cast<unsigned>(b) << 16", "0"},
       "an operand outside|a misaligned swizzle pattern"},
      {"OtherType", 64, {kLayout, "{ F16, BF16 }", "{ BF16, F16 }"}, kWrong},
      {"OtherSlabOfValues", 64, {kLayout, "slab_bytes / 16", "slab_bytes / 32"}, kWrong},
      {"DenseLanes", 64, {kLayout, "32 * warp", "kLanes * warp"}, "a lane outside the warp's quarter"},
      {"InterleavedColumns", 64, {kLayout, "thread / kLanes * count + word", "thread / kLanes + 2 * word"}, kWrong},
      {"InterleavedRows", 128, {kLayout, "thread % kLanes", "thread % 2 * 16 + thread / 2"}, kWrong},
      {"NoWaitForScores",
       128,
       {kLoop, "tcgen05::wait_for_commit", "if (phase == kSummed) tcgen05::wait_for_commit"},
       "before its commit has been waited for|a product races with"},
      {"NoWaitForSums",
       64,
       {kLoop, "tcgen05::wait_for_commit", "if (phase == kScored) tcgen05::wait_for_commit"},
       "before its commit has been waited for|two products that conflict"},
      {"NoWaitForLoads",
       64,
       {kAccumulators, "tcgen05::wait_for_loads();", ""},
       "after a load that has not been waited for"},
      {"NoWaitForStores", 128, {kLoop, "tcgen05::wait_for_stores();", ""}, "a product races with a store"},
      {"SumsPastTheColumns",
       64,
       {kLoop, "C::kKeys + dimension", "C::kColumns + dimension"},
       "columns that are not allocated"},
      {"NoDeallocation",
       128,
       {kLoop, "tcgen05::deallocate(columns_, C::kColumns)", ""},
       "columns that have not been freed"},
  };
}

/// A trap spoils the process.
[[noreturn]] void run_and_exit(int m, const std::vector<Edit>& edits) {
  const Modelled modelled(edits);
  const test::Case made =
      case_of(attention_test::Problem{.group = 64, .tokens = 2, .lengths = {3000, 70}, .page_size = 64});
  const Program program = compile(made.graph, attention_test::forcing(format("attention tcgen05 queries={}", m)));
  const std::vector<test::Expected> expected = test::expected_results(made.graph, made.inputs);
  bool is_right = false;
  const std::string error = test::error_of([&] { is_right = test::matches(program.run(made.inputs), expected); });
  std::cerr << (error != "no error" ? error : is_right ? "the result is right" : kWrong);
  std::_Exit(is_right ? 0 : 1);
}

class GpuPlantedFault : public testing::TestWithParam<Fault> {};

TEST_P(GpuPlantedFault, IsCaught) {
  SKIP_WITHOUT_HOPPER();
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run_and_exit(GetParam().m, {GetParam().edit}), testing::ExitedWithCode(1), GetParam().complaint);
}

INSTANTIATE_TEST_SUITE_P(, GpuPlantedFault, testing::ValuesIn(faults()), testing::PrintToStringParamName());

TEST(GpuPlantedFaults, WithoutOneTheSameCaseIsRight) {
  SKIP_WITHOUT_HOPPER();
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  for (const int m : {64, 128}) EXPECT_EXIT(run_and_exit(m, {}), testing::ExitedWithCode(0), "the result is right");
}

TEST(PlantedFaults, StillFitTheSource) {
  for (const Fault& fault : faults()) EXPECT_NO_THROW(Modelled({fault.edit})) << fault;
}

}  // namespace
}  // namespace fusemm::tcgen05_test
