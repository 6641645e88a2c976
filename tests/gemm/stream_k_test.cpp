#include "backends/native/gemm/common/stream_k.h"

#include "tests/gemm/sweep.h"

namespace fusemm::gemm_test {
namespace {

using enum DType;
using native::LastWave;
using native::share_last_wave;

constexpr native::PartialSumCosts kCosts{.sending = 3, .transit = 4, .adding = 1};

TEST(StreamK, EveryHelperHasWorkAndEveryTailIsCovered) {
  int shared_out = 0;
  for (const int64_t clusters : {7, 57, 66, 132}) {
    for (const int64_t k_steps : {1, 2, 13, 32, 224}) {
      for (int64_t tiles = 1; tiles <= 2 * clusters + 1; ++tiles) {
        SCOPED_TRACE(testing::Message() << tiles << " tiles of " << k_steps << " on " << clusters);
        const auto [plan, steps] = share_last_wave(tiles, clusters, k_steps, kCosts);
        ASSERT_EQ(plan.whole_tiles + plan.shared_tiles, tiles);
        if (plan.helpers == 0) {
          ASSERT_EQ(plan.shared_tiles, 0);
          continue;
        }
        ++shared_out;
        ASSERT_EQ(plan.whole_tiles % clusters, 0);
        ASSERT_LE(plan.helpers + plan.shared_tiles, clusters);
        ASSERT_LT(plan.tail.value, k_steps);
        ASSERT_EQ(plan.helpers, ceil_div(int64_t{plan.shared_tiles} * plan.tail.value, plan.share.value));
        ASSERT_LT(steps, k_steps);
      }
    }
  }
  EXPECT_GT(shared_out, 500);
}

TEST(StreamK, ALongLastWaveIsSpreadNearlyEvenly) {
  for (const int64_t left : {20, 66, 96, 120}) {
    const LastWave wave = share_last_wave(132 + left, 132, 2000, kCosts);
    EXPECT_LT(wave.steps, 1.02 * 2000 * static_cast<double>(left) / 132 + 20) << left;
  }
}

/// Each main loop with fewer tiles than helpers, with more, and after whole waves.
Sweep shared_waves() {
  const std::vector<Layer> kinds{{.name = "precise"},
                                 {.name = "fast", .precision = Precision::Fast},
                                 {.a = S8, .b = S8},
                                 {.a = BF16, .b = BF16, .gating = Gating::Stacked},
                                 {.name = "block scales", .a_blocks = Blocks{}, .b_blocks = Blocks{.rows = 128}},
                                 {.a = BF16, .b = S4},
                                 {.a = E4M3, .b = S4},
                                 {.a = BF16, .b = E4M3, .b_blocks = Blocks{.rows = 128}, .constant = false}};
  Sweep sweep("stream-k");
  for (std::size_t i = 0; i < kinds.size(); ++i) {
    Layer batches = kinds[i].sized(65, 32, 6160).with(scaled);
    batches.a_batch = batches.b_batch = i % 2 == 0 ? 90 : 150;
    sweep.add(kinds[i].sized(300, 264, 8208).with(i % 2 == 0 ? heavy : scaled));
    sweep.add(batches);
  }
  return sweep;
}

TEST(StreamK, EachCaseIsOneStepOfItsKernel) { shared_waves().expect_one_step_of_each_kernel(); }

class GpuStreamK : public OnTarget {};
INSTANTIATE_TEST_SUITE_P(, GpuStreamK, testing::Values("sm_90"), name_of_target);

TEST_P(GpuStreamK, EveryMainLoop) { shared_waves().expect_matches_reference(); }

}  // namespace
}  // namespace fusemm::gemm_test
