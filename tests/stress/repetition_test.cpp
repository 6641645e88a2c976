// Each kernel, run as a server runs it, must give the bits of a run that had everything to itself.

#include <gmock/gmock.h>

#include <array>
#include <cstring>
#include <future>

#include "cuda/kernel.h"
#include "cuda/stream.h"
#include "ir/public.h"
#include "tests/stress/rig.h"
#include "tests/stress/specimens.h"
#include "tests/support/gpu.h"
#include "tests/support/kernel_parts.h"

namespace fusemm::stress_test {
namespace {

/// The worst kernel to have on either side. It lets the next one start at once, and only much later saves and spoils
/// the outputs of the one before, and writes the inputs of the next. It is small, so that the next finds room.
constexpr const char* kNeighbour = R"(
extern "C" __global__ void neighbour(uint4* outputs, uint4* saved, long long output_count,
                                     uint4* inputs, const uint4* fresh, long long input_count) {
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
  for (const long long start = clock64(); clock64() - start < 50000;) {}
  asm volatile("" ::: "memory");
  const long long first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  for (long long i = first; i < output_count; i += step) {
    saved[i] = __ldcg(outputs + i);
    outputs[i] = {~0u, ~0u, ~0u, ~0u};
  }
  for (long long i = first; i < input_count; i += step) inputs[i] = fresh[i];
})";

/// Two sets of inputs on the device, and the outputs that each must give.
struct Pair {
  explicit Pair(const Rig& rig) {
    for (const int variant : {0, 1}) {
      const Bytes bytes = rig.inputs(variant);
      inputs[variant] = uploaded(bytes);
      outputs[variant] = rig.outputs_for(bytes);
    }
    EXPECT_TRUE(outputs[0] != outputs[1]) << "the inputs make no difference";
  }

  /// Whether the outputs of several runs, end to end, are those of inputs `first`, then the others, and so on.
  testing::AssertionResult alternate_in(const Bytes& slots, std::size_t first = 0) const {
    const std::size_t size = outputs[0].size();
    for (std::size_t run = 0; run < slots.size() / size; ++run) {
      const Bytes& want = outputs[(first + run) % 2];
      const std::byte* got = &slots[run * size];
      if (std::memcmp(got, want.data(), size) == 0) continue;
      return testing::AssertionFailure() << "run " << run << " differs at byte "
                                         << std::mismatch(got, got + size, want.begin()).first - got;
    }
    return testing::AssertionSuccess();
  }

  std::array<cuda::DeviceBuffer, 2> inputs;
  std::array<Bytes, 2> outputs;
};

constexpr std::size_t kRunsPerBurst = 20;

/// Runs back to back, each with outputs of its own, on one workspace.
testing::AssertionResult bursts_agree(const Rig& rig, const Pair& pair, std::size_t runs, std::size_t first) {
  const cuda::Stream stream;
  const Workspace workspace(rig.program());
  const cuda::DeviceBuffer slots(kRunsPerBurst * rig.output_bytes());
  Bytes got(slots.size());
  for (std::size_t done = 0; done < runs; done += kRunsPerBurst) {
    cuda::fill(slots.data(), kPoison, slots.size());
    for (std::size_t run = 0; run < kRunsPerBurst; ++run) {
      rig.enqueue(pair.inputs[(first + run) % 2].data(), slots.data() + run * rig.output_bytes(), workspace,
                  stream.get());
    }
    cuda::synchronize(stream.get());
    cuda::download(got, slots.data());
    if (auto result = pair.alternate_in(got, first); !result) return result << ", after " << done << " good runs";
  }
  return testing::AssertionSuccess();
}

/// Every run has the same buffers, and a neighbour on either side.
void expect_agrees_between_neighbours(const test::Case& each) {
  const Rig rig(each);
  const Pair pair(rig);
  const cuda::Kernel neighbour(cuda::compile({"neighbour", kNeighbour}, cuda::current_target()));
  const Workspace workspace(rig.program());
  const cuda::DeviceBuffer inputs(rig.input_bytes()), outputs = poisoned(rig.output_bytes());
  const cuda::DeviceBuffer slots(kRunsPerBurst * rig.output_bytes());
  const auto enqueue = [&](void* stream) {
    for (std::size_t run = 0; run < kRunsPerBurst; ++run) {
      rig.enqueue(inputs.data(), outputs.data(), workspace, stream);
      std::array pointers{outputs.data(), slots.data() + run * outputs.size(), inputs.data(),
                          pair.inputs[(run + 1) % 2].data()};
      std::array counts{outputs.size() / 16, inputs.size() / 16};
      std::array<void*, 6> arguments{&pointers[0], &pointers[1], &counts[0], &pointers[2], &pointers[3], &counts[1]};
      neighbour.launch({.grid = {16, 1, 1}, .threads = 256, .pdl = true}, arguments.data(), stream);
    }
  };
  const cuda::Stream stream;
  const cuda::CapturedGraph graph(enqueue);
  cuda::copy(inputs.data(), pair.inputs[0].data(), inputs.size());
  for (const bool replays : {false, true, true}) {
    cuda::fill(slots.data(), kPoison, slots.size());
    replays ? graph.launch(stream.get()) : enqueue(stream.get());
    EXPECT_TRUE(pair.alternate_in(downloaded(slots, stream.get()))) << (replays ? "in a graph" : "on a stream");
  }
}

test::Case without_constants(const Specimen& specimen, Size size) {
  test::Case each = specimen.make(size);
  each.options.constants.clear();
  // Weights that are not packed are offered other tiles.
  if (each.options.kernel.find(' ') != std::string::npos && ir::is_int4(each.graph.parameter_types()[1].dtype))
    each.options.kernel = specimen.kernel();
  return each;
}

class GpuStress : public testing::TestWithParam<Specimen> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    if (!GetParam().name.starts_with("mma")) SKIP_WITHOUT_HOPPER();
  }

  static test::Case busy() { return GetParam().make(Size::Busy); }
};

// scripts/stress.sh runs this one under the sanitizers.
TEST_P(GpuStress, TinyCaseMatchesTheReference) { test::expect_all_match_reference({GetParam().make(Size::Tiny)}); }

TEST_P(GpuStress, AThousandRunsGiveTheSameBits) {
  const Rig rig(busy());
  EXPECT_TRUE(bursts_agree(rig, Pair(rig), 1000, 0));
}

TEST_P(GpuStress, AGraphIsReplayedOnChangedInputs) {
  const Rig rig(busy());
  const Workspace workspace(rig.program());
  const cuda::DeviceBuffer inputs(rig.input_bytes()), outputs(rig.output_bytes());
  const cuda::CapturedGraph graph([&](void* stream) { rig.enqueue(inputs.data(), outputs.data(), workspace, stream); });
  for (int variant = 0; variant < 3; ++variant) {
    const Bytes bytes = rig.inputs(variant);
    cuda::upload(inputs.data(), bytes);
    cuda::fill(outputs.data(), kPoison, outputs.size());
    graph.launch(nullptr);
    EXPECT_TRUE(downloaded(outputs) == rig.outputs_for(bytes)) << "replay " << variant;
  }
}

TEST_P(GpuStress, TwoThreadsShareAProgramOnTwoStreams) {
  const Rig rig(busy());
  const Pair pair(rig);
  auto other = std::async(std::launch::async, [&] { return bursts_agree(rig, pair, 100, 1); });
  EXPECT_TRUE(bursts_agree(rig, pair, 100, 0));
  EXPECT_TRUE(other.get());
}

TEST_P(GpuStress, OverlappedLaunchesReuseBuffers) { expect_agrees_between_neighbours(busy()); }

TEST_P(GpuStress, WeightsAreRewrittenByTheKernelJustBefore) {
  expect_agrees_between_neighbours(without_constants(GetParam(), Size::Busy));
}

INSTANTIATE_TEST_SUITE_P(, GpuStress, testing::ValuesIn(specimens()), testing::PrintToStringParamName());

TEST(Specimens, RunOnTheKernelThatTheyName) {
  for (const Specimen& specimen : specimens()) {
    SCOPED_TRACE(specimen.name);
    for (const Size size : {Size::Tiny, Size::Busy}) {
      EXPECT_THAT(kernels_of(specimen.make(size)),
                  testing::Each(testing::AnyOf(testing::StartsWith(specimen.kernel()), testing::StartsWith("route"))));
    }
    EXPECT_THAT(kernels_of(without_constants(specimen, Size::Busy)), testing::Not(testing::IsEmpty()));
  }
}

// The sanitizers see only the tiny ones.
TEST(Specimens, HaveEveryPartOfEveryKernel) {
  std::set<std::string> covered;
  for (const Specimen& specimen : specimens()) {
    test::Case each = specimen.make(Size::Tiny);
    each.options.target = "sm_90";
    each.options.use_tuning_records = false;
    covered.merge(
        test::parts_of(compiler::lower(ir_of(each.graph), each.options, compiler::platform_to_plan_for(each.options))));
  }
  EXPECT_THAT(test::parts_missing_from(covered), testing::IsEmpty());
}

}  // namespace
}  // namespace fusemm::stress_test
