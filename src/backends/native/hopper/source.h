#pragma once

#include "backends/native/hopper/config.h"

namespace fusemm::native::hopper {

/// The text that instantiates kernels/hopper/tiled.cuh or streamed.cuh. It does not depend on M, N or K.
plan::KernelSource generate(const Problem& problem, const Variant& variant, const Layout& layout);

}  // namespace fusemm::native::hopper
