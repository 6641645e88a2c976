#pragma once

#include "backends/native/gemm/sm90/config.h"

namespace fusemm::native::sm90 {

/// Compiles the kernel and loads it on the current device.
plan::Launcher load(const Problem& problem, const Config& config, const Layout& layout);

}  // namespace fusemm::native::sm90
