#pragma once

#include "backends/native/attention/config.h"

namespace fusemm::native::attention {

/// The lengths are on the device, so the caches are taken to be full.
double estimate_us(const Task& task, const Config& config);

}  // namespace fusemm::native::attention
