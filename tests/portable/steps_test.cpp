#include "backends/cpu/backend.h"
#include "cuda/jit.h"
#include "support/parallel.h"
#include "support/text.h"
#include "tests/portable/matmuls.h"
#include "tests/support/gpu.h"

namespace fusemm::portable_test {
namespace {

using Contents = std::vector<std::vector<std::byte>>;

std::vector<std::byte> result_on_cpu(const plan::Plan& plan, Contents contents) {
  std::vector<void*> pointers;
  for (std::vector<std::byte>& buffer : contents) pointers.push_back(buffer.data());
  cpu::run(plan.steps[0], pointers);
  return contents[0];
}

/// Each buffer ends where its allocation does, so that memcheck sees a load past it.
std::vector<std::byte> result_on_gpu(const plan::Plan& plan, Contents contents, const plan::Candidate& candidate) {
  std::vector<cuda::DeviceBuffer> memory;
  std::vector<void*> pointers;
  for (std::size_t i = 0; i < contents.size(); ++i) {
    const int64_t skipped = plan.buffers[i].alignment % 256;
    pointers.push_back(memory.emplace_back(skipped + contents[i].size()).data() + skipped);
    cuda::upload(pointers.back(), contents[i]);
  }
  candidate.load()({.buffers = pointers});
  cuda::synchronize(nullptr);
  cuda::download(contents[0], pointers[0]);
  return contents[0];
}

/// Empty if there are none.
std::string differences(const MatmulSpec& matmul, const std::byte* got, const std::byte* want) {
  std::string text;
  int64_t count = 0;
  for (int64_t i = 0; i < matmul.batch * matmul.m * matmul.n; ++i) {
    const double actual = host::to_double(host::read_element(got, matmul.accumulator, i));
    const double expected = host::to_double(host::read_element(want, matmul.accumulator, i));
    if (actual == expected || ++count > 4) continue;
    text += format("[{}, {}, {}] is {}, not {}; ", i / matmul.n / matmul.m, i / matmul.n % matmul.m, i % matmul.n,
                   actual, expected);
  }
  return count == 0 ? "" : format("{}{} wrong in all", text, count);
}

TEST(GpuPortableSteps, EveryTileGivesExactSums) {
  SKIP_WITHOUT_GPU();
  const plan::Target target = cuda::current_target();
  std::vector<plan::KernelSource> sources;
  for (const MatmulSpec& matmul : matmuls()) {
    for (const auto& each : offer_for(plan_of(matmul), target).candidates) sources.push_back(each.source());
  }
  parallel_for(std::ssize(sources), 1, [&](int64_t i, int64_t) { cuda::compile(sources[i], target); });

  for (const MatmulSpec& matmul : matmuls()) {
    const plan::Plan plan = plan_of(matmul);
    const Contents contents = contents_of(plan);
    const std::vector<std::byte> want = result_on_cpu(plan, contents);
    for (const plan::Candidate& candidate : offer_for(plan, target).candidates) {
      SCOPED_TRACE(matmul.name + ", " + candidate.kernel);
      EXPECT_EQ(differences(matmul, result_on_gpu(plan, contents, candidate).data(), want.data()), "");
    }
  }
}

}  // namespace
}  // namespace fusemm::portable_test
