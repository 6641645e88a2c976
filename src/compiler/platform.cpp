#include "compiler/platform.h"

#include <algorithm>

#include "backends/cpu/backend.h"
#include "backends/cublaslt/backend.h"
#include "backends/cudnn/backend.h"
#include "backends/native/backend.h"
#include "cuda/device.h"
#include "support/text.h"

namespace fusemm::compiler {
namespace {

constexpr std::array<std::string_view, 4> kBackendNames{"native", "cublaslt", "cudnn", "cpu"};

bool is_vendors(std::string_view backend) { return backend == "cublaslt" || backend == "cudnn"; }

void check(const Options& options) {
  if (!options.backend.empty() && std::ranges::count(kBackendNames, options.backend) == 0) {
    fail("unknown back end '{}'; the back ends are {}", options.backend, join(kBackendNames));
  }
  if (options.batch_invariant && is_vendors(options.backend)) {
    fail("the back end {} is not batch invariant: it chooses its order of summation by the token count",
         options.backend);
  }
  if (options.cudnn_fusion_level < 0 || options.cudnn_fusion_level > 2) {
    fail("the cuDNN fusion level is {}; it must be 0, 1 or 2", options.cudnn_fusion_level);
  }
}

std::string cudnn_exclusion(int level, const plan::Target& target) {
  if (level == 0) return "the cuDNN fusion level is 0";
  if (level == 1 && target.capability < 100) return "cuDNN fusion level 1 is for Blackwell and later";
  return "";
}

plan::Target named_target(const Options& options) {
  plan::Target target = plan::target_named(options.target);
  if (options.device == (target.is_cpu() ? Device::Cuda : Device::Cpu)) {
    fail("the target {} contradicts the device {}", options.target, target.is_cpu() ? "cuda" : "cpu");
  }
  return target;
}

plan::Target present_target(const Options& options) {
  const bool names_gpu = !options.target.empty() && !named_target(options).is_cpu();
  const bool names_cpu = !options.target.empty() && !names_gpu;
  if (options.device == Device::Cpu || names_cpu) return {};
  if (options.device == Device::Auto && options.backend == "cpu") return {};

  const std::optional<std::string> reason = cuda::unavailable_reason();
  if (!reason) return cuda::current_target();
  if (options.device == Device::Cuda) fail("the device cuda needs a GPU: {}", *reason);
  if (names_gpu) fail("running on {} needs a GPU: {}", options.target, *reason);
  if (!options.backend.empty()) fail("the back end {} needs a GPU: {}", options.backend, *reason);
  return {};
}

}  // namespace

std::vector<Backend> backends_for(const plan::Target& target, const Options& options) {
  std::vector<Backend> backends{{"cpu", cpu::offer, "", {{.offer = cpu::offer, .has_block_sums = true}}}};
  if (!target.is_cpu()) {
    backends = {{"native", native::offer, "", native::families(target)},
                {"cublaslt", cublaslt::offer, "", {cublaslt::family(target)}},
                {"cudnn", cudnn::offer, cudnn_exclusion(options.cudnn_fusion_level, target), {cudnn::family(target)}}};
  }
  for (Backend& backend : backends) {
    if (options.batch_invariant && is_vendors(backend.name)) backend.exclusion = "it is not batch invariant";
  }
  if (options.backend.empty()) return backends;
  if (std::ranges::count(backends, options.backend, &Backend::name) == 0) {
    fail("the back end {} does not run on {}", options.backend, target.is_cpu() ? "the CPU" : "a GPU");
  }
  for (Backend& backend : backends) {
    backend.exclusion = backend.name == options.backend ? "" : format("{} was asked for", options.backend);
  }
  return backends;
}

Platform platform_to_plan_for(const Options& options) {
  check(options);
  const plan::Target target = options.target.empty() ? present_target(options) : named_target(options);
  return {target, backends_for(target, options)};
}

Platform platform_to_run_on(const Options& options) {
  check(options);
  const plan::Target target = present_target(options);
  if (!options.target.empty() && named_target(options).capability != target.capability) {
    fail("cannot run for the target {}: the device is {} ({})", options.target, target.name(), target.gpu);
  }
  return {target, backends_for(target, options)};
}

}  // namespace fusemm::compiler
