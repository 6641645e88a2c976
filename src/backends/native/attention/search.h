#pragma once

#include <vector>

#include "backends/native/attention/config.h"

namespace fusemm::native::attention {

/// All that fit the GPU.
std::vector<Config> configurations(const Task& task);

}  // namespace fusemm::native::attention
