#pragma once

#include "backends/native/hopper/config.h"

namespace fusemm::native::hopper {

/// Compiles the kernel and loads it on the current device.
plan::Launcher load(const Problem& problem, const Config& config, const Layout& layout);

}  // namespace fusemm::native::hopper
