#pragma once

#include <vector>

#include "compiler/choice.h"
#include "fusemm/options.h"
#include "plan/target.h"

namespace fusemm::compiler {

/// What a graph is compiled for, and who competes for its steps.
struct Platform {
  plan::Target target;
  std::vector<Backend> backends;  ///< The first takes any step.

  Device device() const { return target.is_cpu() ? Device::Cpu : Device::Cuda; }
};

std::vector<Backend> backends_for(const plan::Target& target, const Options& options);

/// The platform that the options name. It need not be in this machine.
Platform platform_to_plan_for(const Options& options);
/// The same, but it must be.
Platform platform_to_run_on(const Options& options);

}  // namespace fusemm::compiler
