#pragma once

#include "backends/native/attention/config.h"

namespace fusemm::native::attention {

plan::Launcher load(const Task& task, const Config& config);

}  // namespace fusemm::native::attention
