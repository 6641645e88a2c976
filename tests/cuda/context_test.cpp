#ifndef FUSEMM_CPU_ONLY

#include "cuda/context.h"

#include <gmock/gmock.h>

#include <future>

#include "cuda/driver.h"
#include "fusemm/ops.h"
#include "fusemm/program.h"
#include "tests/support/gpu.h"
#include "tests/support/tensors.h"

namespace fusemm::cuda {
namespace {

constexpr unsigned kSms = 16;

/// A green context.
class Partition {
 public:
  Partition() {
    CUdevResource whole{}, part{};
    CUdevResourceDesc description = nullptr;
    unsigned parts = 1;
    check(cuDeviceGetDevResource(current_device(), &whole, CU_DEV_RESOURCE_TYPE_SM), "finding the SMs");
    check(cuDevSmResourceSplitByCount(&part, &parts, &whole, nullptr, 0, kSms), "splitting the SMs");
    check(cuDevResourceGenerateDesc(&description, &part, 1), "describing the SMs");
    check(cuGreenCtxCreate(&green_, description, current_device(), CU_GREEN_CTX_DEFAULT_STREAM), "making a context");
    check(cuCtxFromGreenCtx(&context_, green_), "converting a context");
  }
  Partition(const Partition&) = delete;
  Partition& operator=(const Partition&) = delete;
  ~Partition() { cuGreenCtxDestroy(green_); }

  Context context() const { return context_; }

 private:
  Library library = driver().library;
  FUSEMM_FUNCTION(cuDeviceGetDevResource);
  FUSEMM_FUNCTION(cuDevSmResourceSplitByCount);
  FUSEMM_FUNCTION(cuDevResourceGenerateDesc);
  FUSEMM_FUNCTION(cuGreenCtxCreate);
  FUSEMM_FUNCTION(cuCtxFromGreenCtx);
  FUSEMM_FUNCTION(cuGreenCtxDestroy);
  CUgreenCtx green_ = nullptr;
  CUcontext context_ = nullptr;
};

class GpuPartition : public ::testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    if (driver().cuCtxGetDevResource == nullptr) GTEST_SKIP() << "the driver has no green contexts";
    const Value x = graph.parameter({DType::BF16, {16, 1024}});
    graph.output(dense(x, graph.parameter({DType::BF16, {512, 1024}})));
    inputs = test::random_inputs(graph);
  }

  Graph graph;
  std::vector<Tensor> inputs;
};

TEST_F(GpuPartition, IsATargetOfItsOwn) {
  const plan::Target whole = current_target();
  const Partition partition;
  const ContextScope scope(partition.context());
  EXPECT_EQ(current_target().sm_count, kSms);
  EXPECT_EQ(current_target().gpu, whole.gpu + " (16 SMs)");
}

TEST_F(GpuPartition, RunsAProgramOfTheWholeGpuWithoutBeingLeft) {
  const Home home = Home::current();
  const Program program = compile(graph);
  const std::vector<Tensor> expected = program.run(inputs);
  const Partition partition;
  const ContextScope scope(partition.context());
  EXPECT_TRUE(program.run(inputs) == expected);
  const ContextScope running = home.enter();
  EXPECT_EQ(current_context(), partition.context());
}

TEST_F(GpuPartition, IsOutlivedByItsPrograms) {
  for (const char* backend : {"native", "cublaslt"}) {
    std::optional<Program> program;
    std::vector<Tensor> expected;
    {
      const Partition partition;
      const ContextScope scope(partition.context());
      program = compile(graph, {.constants = {1}, .backend = backend});
      expected = program->run(inputs);
    }
    EXPECT_TRUE(program->run(inputs) == expected);
    EXPECT_TRUE(std::async(std::launch::async, [&] { return program->run(inputs); }).get() == expected);
  }
}

}  // namespace
}  // namespace fusemm::cuda

#endif
