// Attention in tensor memory, on a GPU that has it, or else on the model.

#include <gmock/gmock.h>

#include "cuda/device.h"
#include "support/environment.h"
#include "tests/attention/every_loop.h"
#include "tests/tcgen05/modelled.h"

namespace fusemm::attention_test {
namespace {

std::vector<std::string> every_tile() {
  std::vector<std::string> kernels;
  for (const char* m : {"64", "128"}) {
    for (const char* keys : {"32", "64", "128"})
      kernels.push_back(std::string("attention tcgen05 queries=") + m + " keys=" + keys);
  }
  return kernels;
}

void skip_unless(bool holds, const char* reason) {
  if (!holds) GTEST_SKIP() << reason;
}

std::shared_ptr<const void> on_hardware() {
  skip_unless(cuda::current_target().has_tensor_memory(), "the GPU is not sm_100 or sm_103");
  skip_unless(environment("FUSEMM_NVRTC_FLAGS").value_or("").find("-DFUSEMM_WATCHDOG") != std::string::npos,
              "the kernel could hang without the watchdog: use `make blackwell`");
  return nullptr;
}

std::shared_ptr<const void> on_the_model() {
  const bool is_hopper = cuda::current_target().is_hopper();
  skip_unless(is_hopper, "the GPU is not sm_90");
  return is_hopper ? std::make_shared<tcgen05_test::Modelled>() : nullptr;
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(, GpuEveryLoop,
                         testing::Values(Loops{"Hardware", every_tile(), on_hardware},
                                         Loops{"Model", every_tile(), on_the_model}),
                         testing::PrintToStringParamName());

}  // namespace fusemm::attention_test
