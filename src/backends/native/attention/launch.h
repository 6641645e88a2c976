#pragma once

#include "backends/native/attention/config.h"
#include "plan/backend.h"

namespace fusemm::native::attention {

/// A step, with what the kernel needs of its request.
struct Task {
  plan::Attention attention;
  bool query_in_pairs = false, result_in_fours = false;  ///< Whether such runs are adjacent and aligned.
  plan::Target target;
  plan::Pdl pdl;
};

plan::KernelSource generate(const Task& task, const Config& config);

plan::Launcher load(const Task& task, const Config& config);

}  // namespace fusemm::native::attention
