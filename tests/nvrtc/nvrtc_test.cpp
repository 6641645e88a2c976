// Compiles each kind of kernel. CTest runs this with the oldest and the newest NVRTC that fusemm accepts, too.

#include <gmock/gmock.h>

#include "bench/families.h"
#include "cuda/info.h"
#include "fusemm/program.h"
#include "support/environment.h"
#include "support/parallel.h"

namespace fusemm::bench {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

struct Sampled {
  std::string_view family;
  Size size;
  std::string kernel;
};

std::vector<Sampled> samples() {
  std::vector<Sampled> all{{"bf16", {16, 4096, 4096}},
                           {"fp8_tensor", {64, 4096, 4096}},
                           {"fp8_relu_requant", {4096, 4096, 4096}},
                           {"mlp_fp8_block", {16, 4096, 4096}},
                           {"mlp_fp8_block", {4096, 4096, 4096}},
                           {"fp8_block_grouped", {32, 4096, 4096, 8}},
                           {"bf16_grouped", {32, 4096, 4096, 8}},
                           {"int8_row", {256, 4096, 4096}},
                           {"w4a16_grouped", {32, 4096, 4096, 8}},
                           {"moe_fp8_block", {.m = 16, .n = 2048, .k = 768, .experts = 128, .top_k = 8}},
                           {"moe_w4a16", {.m = 4096, .n = 2048, .k = 768, .experts = 128, .top_k = 8}},
                           {"w4a16", {64, 4096, 4096}, "portable"},
                           {"decode_bf16", {32, 128, 4096, 1, 8}},
                           {"decode_fp8", {64, 128, 4096, 16, 1}}};
  // Operands that come from registers are what ptxas most often serializes.
  for (const char* family : {"w4a16", "w4a16_zero", "w4a16_f16", "w4a8"}) {
    for (const int64_t tokens : {16, 64, 256, 4096}) all.push_back({family, {tokens, 4096, 4096}});
  }
  return all;
}

TEST(Nvrtc, CompilesEveryKernelAndKeepsWgmmaAsynchronous) {
  const std::vector<cuda::LibraryInfo> libraries = cuda::library_info();
  if (libraries.size() == 1) GTEST_SKIP() << libraries[0].problem;
  const cuda::LibraryInfo& nvrtc = libraries.at(1);
  ASSERT_THAT(nvrtc.path, ::testing::StartsWith(environment("FUSEMM_TEST_NVRTC").value_or("")));
  if (!nvrtc.problem.empty()) GTEST_SKIP() << nvrtc.problem;

  const std::vector<Sampled> all = samples();
  parallel_for(std::ssize(all), 1, [&](int64_t i, int64_t) {
    const Family& family = *family_named(all[i].family);
    const Options options{
        .target = "sm_90", .constants = family.constants(), .backend = "native", .kernel = all[i].kernel};
    const std::vector<CompiledKernel> kernels = precompile(family.graph(all[i].size), options);
    EXPECT_FALSE(kernels.empty());
    for (const CompiledKernel& kernel : kernels) {
      // C75xx are ptxas' warnings that it serializes wgmma or ignores setmaxnreg.
      EXPECT_THAT(kernel.log, Not(HasSubstr("C75"))) << nvrtc.version << ", " << family.name << ", " << kernel.kernel;
    }
  });
}

}  // namespace
}  // namespace fusemm::bench
