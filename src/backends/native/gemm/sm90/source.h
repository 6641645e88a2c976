#pragma once

#include "backends/native/gemm/sm90/config.h"

namespace fusemm::native::sm90 {

/// The text that instantiates kernels/gemm/sm90/tiled.cuh or streamed.cuh. It does not depend on M, N or K.
plan::KernelSource generate(const Problem& problem, const Variant& variant, const Layout& layout);

}  // namespace fusemm::native::sm90
