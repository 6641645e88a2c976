#include "cuda/device.h"

#include <gmock/gmock.h>

#include <future>
#include <vector>

#include "cuda/kernel.h"
#include "cuda/stream.h"
#include "cuda/tensor_map.h"
#include "cuda/timing.h"

namespace fusemm::cuda {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Adds 1 to a counter for each block, by way of static memory and of the last byte of dynamic shared memory.
constexpr const char* kCount = R"(
extern "C" __global__ void count(int* counters, unsigned shared_bytes) {
  __shared__ volatile int fixed[256];
  extern __shared__ volatile char dynamic[];
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (threadIdx.x != 0) return;
  fixed[blockIdx.x] = dynamic[shared_bytes - 1] = 1;
  counters[blockIdx.x] += fixed[blockIdx.x] * dynamic[shared_bytes - 1];
})";
constexpr unsigned kBlocks = 8;

class GpuDevice : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = unavailable_reason()) GTEST_SKIP() << *reason;
    target = current_target();
    kernel.emplace(compile({"count", kCount}, target));
    counters = DeviceBuffer(kBlocks * sizeof(int));
    fill(counters.data(), std::byte{0}, counters.size());
  }

  void launch(void* stream) {
    void* address = counters.data();
    std::array<void*, 2> arguments{&address, &shape.shared_bytes};
    kernel->launch(shape, arguments.data(), stream);
  }

  std::vector<int> counts(void* stream) const {
    synchronize(stream);
    std::vector<int> host(kBlocks);
    download(std::as_writable_bytes(std::span(host)), counters.data());
    return host;
  }

  plan::Target target;
  std::optional<Kernel> kernel;
  DeviceBuffer counters;
  LaunchShape shape{.grid = {kBlocks, 1, 1}, .shared_bytes = 16};
};

TEST(Device, WithoutAGpuEveryCallGivesTheReason) {
  const auto reason = unavailable_reason();
  if (!reason) GTEST_SKIP() << "there is a GPU";
  EXPECT_THAT(current_target, ThrowsMessage<Error>(*reason));
}

TEST_F(GpuDevice, CopiesBothWays) {
  const std::vector<int> values{1, 2, 3, 4, 5, 6, 7, 8};
  const DeviceBuffer staging(counters.size());
  upload(staging.data(), std::as_bytes(std::span(values)));
  cuda::copy(counters.data(), staging.data(), staging.size());
  EXPECT_EQ(counts(nullptr), values);
  EXPECT_THAT([] { DeviceBuffer(std::size_t{1} << 50); }, ThrowsMessage<Error>(HasSubstr("out of memory")));
}

TEST_F(GpuDevice, LaunchesWithAllTheSharedMemoryInClusters) {
  shape.shared_bytes = target.shared_bytes - 1024;
  shape.pdl = true;
  EXPECT_EQ(kernel->max_active_clusters(shape), target.sm_count);
  if (target.is_hopper()) {
    shape.cluster = 2;
    EXPECT_THAT(kernel->max_active_clusters(shape),
                ::testing::AllOf(::testing::Gt(0), ::testing::Le(target.sm_count / 2)));
  }
  launch(nullptr);
  launch(nullptr);
  EXPECT_THAT(counts(nullptr), Each(2));
  shape.shared_bytes += 1024;
  EXPECT_THAT([&] { launch(nullptr); }, ThrowsMessage<Error>(HasSubstr("launching count")));
}

TEST_F(GpuDevice, LaunchesFromAFreshThread) {
  const Stream stream;
  std::async(std::launch::async, [&] { launch(stream.get()); }).get();
  EXPECT_THAT(counts(stream.get()), Each(1));
}

TEST_F(GpuDevice, CapturesAndReplays) {
  const Stream stream;
  EXPECT_FALSE(is_capturing(stream.get()));
  const CapturedGraph graph([&](void* captured) {
    EXPECT_TRUE(is_capturing(captured));
    launch(captured);
  });
  EXPECT_EQ(graph.nodes(), 1);
  EXPECT_THAT(counts(stream.get()), Each(0));
  graph.launch(stream.get());
  EXPECT_THAT(counts(stream.get()), Each(1));
  EXPECT_THROW(CapturedGraph{synchronize}, Error);
}

TEST_F(GpuDevice, TimingReplaysTwiceForEachSample) {
  EXPECT_GT(time_launches([&](int, void* stream) { launch(stream); }, 4, 3), 0);
  EXPECT_THAT(counts(nullptr), Each(4 * 3 * 2));
}

TEST_F(GpuDevice, EncodesTensorMaps) {
  if (target.capability < 90) GTEST_SKIP() << "no TMA";
  TensorMapShape map{.extent = {128, 8, 1}, .stride_bytes = {128, 1024}, .box = {128, 8, 1}, .swizzle_bytes = 128};
  EXPECT_NE(encode_tensor_map(map, counters.data()).opaque, TensorMap().opaque);
  map.stride_bytes[0] = 129;
  EXPECT_THAT([&] { encode_tensor_map(map, counters.data()); }, ThrowsMessage<Error>(HasSubstr("byte strides 129")));
}

}  // namespace
}  // namespace fusemm::cuda
