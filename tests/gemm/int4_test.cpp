#include "tests/gemm/sweep.h"

namespace fusemm::gemm_test {
namespace {

using enum DType;

Layer layer(std::string name, DType a, DType b, int64_t m, int64_t n, int64_t k, const Groups& groups) {
  return {.name = std::move(name), .a = a, .b = b, .m = m, .n = n, .k = k, .groups = groups};
}

Sweep half_formats() {
  Sweep sweep;
  const Layer common{.name = "groups of 128", .a = BF16, .b = S4};
  sweep.add({common.sized(3, 200, 7392), common.sized(3, 8, 144)});
  sweep.add({common.sized(300, 200, 1040), common.sized(300, 4400, 144)});
  sweep.add(layer("groups of 32", F16, U4, 13, 75, 2064, {.size = 32, .zero = U4}));
  sweep.add(layer("groups of 64", BF16, U4, 65, 130, 96, {.size = 64, .zero = U4}));
  sweep.add(layer("groups of 192", F16, S4, 29, 72, 1040, {.size = 192, .zero = S4}));
  sweep.add(layer("groups of 256", F16, U4, 129, 72, 7392, {.size = 256, .constant_zero = 8}));
  sweep.add(layer("whole channels", BF16, U4, 50, 200, 2064, {.size = 0, .zero = U4}));
  sweep.add(layer("float zero points", F16, U4, 1, 200, 2064, {.zero = F16}));
  sweep.add(layer("byte zero points", BF16, U4, 141, 200, 1040, {.size = 64, .zero = U8}));
  sweep.add(layer("offsets", BF16, U4, 13, 200, 2048, {.size = 64, .offset = true}));
  sweep.add(layer("f32 scales", BF16, S4, 100, 200, 1040, {.scale = F32}));
  return sweep;
}

/// Each wgmma then has scales of its own, and a stage up to 32 lines of them.
Sweep groups_of_16() {
  Sweep sweep;
  const Layer symmetric = layer("groups of 16", BF16, S4, 3, 200, 2064, {.size = 16});
  sweep.add_all(symmetric);
  sweep.add({symmetric.sized(300, 200, 1032), symmetric.sized(300, 4400, 24)});
  sweep.add(layer("zero points", F16, U4, 29, 75, 1048, {.size = 16, .zero = U4}));
  sweep.add(layer("offsets and f32 scales", BF16, U4, 100, 130, 1040, {.size = 16, .scale = F32, .offset = true}));
  Layer gated = layer("batches, gated", F16, U4, 13, 136, 528, {.size = 16, .zero = F16});
  gated.a_batch = gated.b_batch = 3;
  gated.gating = Gating::TwoWeights;
  sweep.add(gated);
  return sweep;
}

Sweep fp8_formats() {
  Sweep sweep;
  const Layer common{.name = "groups of 128", .a = E4M3, .b = S4};
  sweep.add(common.sized(3, 200, 7392));
  sweep.add({common.sized(300, 200, 1040), common.sized(300, 4400, 144)});
  sweep.add(layer("groups of 32", E4M3, U4, 29, 75, 96, {.size = 32, .zero = U4}));
  sweep.add(layer("groups of 64", E4M3, S4, 65, 200, 1040, {.size = 64, .scale = F32, .zero = S4}));
  sweep.add(layer("groups of 256", E5M2, U4, 13, 200, 7392, {.size = 256, .constant_zero = 8}));
  sweep.add(layer("whole channels", E4M3, S4, 50, 200, 2064, {.size = 0}));
  return sweep;
}

/// `tiled` holds its accumulators transposed here, so its epilogue takes other paths than with dense weights.
Sweep batches_and_epilogues() {
  const auto maxima = [](Graph& graph, const Value& acc) {
    graph.output(acc);
    for (const Axes& axes : {Axes{1, 2}, Axes{1}, Axes{2}}) graph.output(reduce_max(-1 - abs(acc), axes));
  };
  Sweep sweep;
  // K ends inside a stage, whose rest is then the next batch's codes.
  Layer batches = layer("batches", BF16, U4, 67, 136, 1040, {.zero = U4}).with(maxima);
  batches.a_batch = batches.b_batch = 3;
  Layer shared_tokens = batches;
  shared_tokens.a_batch = 1;
  sweep.add({batches, shared_tokens});
  sweep.add(Layer{.name = "shared weights", .b = S4, .a_batch = 150, .batch_inside = true, .epilogue = scaled}.sized(
      13, 40, 400));
  sweep.add(
      Layer{.name = "heavy", .a = F16, .b = S4, .padding = 16, .pdl = false, .epilogue = heavy}.sized(141, 272, 1040));
  return sweep;
}

class TunedInt4 : public ForTarget {};
FOR_SOME_TARGETS(TunedInt4);

class GpuTunedInt4 : public OnTarget {};
ON_EVERY_TARGET(GpuTunedInt4);

TEST_P(TunedInt4, EachCaseIsOneStepOfItsKernel) {
  for (const Sweep& sweep : {half_formats(), groups_of_16(), fp8_formats(), batches_and_epilogues()}) {
    sweep.expect_one_step_of_each_kernel();
  }
}

TEST_P(GpuTunedInt4, With16BitActivations) { half_formats().expect_matches_reference(); }

TEST_P(GpuTunedInt4, WideTilesWithFp8Activations) {
  if (!target().is_hopper()) GTEST_SKIP() << "only `tiled` promotes in pieces";
  Sweep sweep("256x128x128");
  sweep.add(Layer{.b = S4, .m = 300, .n = 264, .k = 1168}.with(scaled));
  sweep.add(Layer{.b = U4, .m = 141, .n = 72, .k = 8192, .groups = {.size = 256, .constant_zero = 8}});
  sweep.expect_matches_reference();
}

TEST_P(GpuTunedInt4, ScalesThatLeaveTheUsualRangeHalfwayAlongK) {
  Layer layer{.a = BF16, .b = S4, .m = 64, .n = 136, .k = 2048};
  layer.plant = [](std::vector<Tensor>& inputs) {
    constexpr int64_t kGroups = 16;
    inputs[2].set(3 * kGroups + 7, 100);
    inputs[2].set(70 * kGroups + 9, 0x1.02p-120);
  };
  Sweep sweep;
  sweep.add(layer);
  sweep.expect_matches_reference();
}

TEST_P(GpuTunedInt4, WithGroupsOf16) { groups_of_16().expect_matches_reference(); }

TEST_P(GpuTunedInt4, WithFp8Activations) { fp8_formats().expect_matches_reference(); }

TEST_P(GpuTunedInt4, BatchesAndEpilogues) { batches_and_epilogues().expect_matches_reference(); }

}  // namespace
}  // namespace fusemm::gemm_test
