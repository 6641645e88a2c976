#pragma once

#include "backends/native/attention/config.h"
#include "plan/backend.h"

namespace fusemm::native::attention {

plan::KernelSource generate(const plan::Attention& attention, const Config& config);

plan::Launcher load(const plan::Attention& attention, const Config& config, const plan::Target& target, bool overlap);

}  // namespace fusemm::native::attention
