#pragma once

#include <string>
#include <vector>

#include "cuda/jit.h"
#include "cuda/library.h"
#include "cuda/stand_in.h"

namespace fusemm::cuda {

/// Loads NVRTC, with the built-ins that it needs. Throws if it is missing.
const Library& nvrtc_library();

/// Such as "13.0".
std::string nvrtc_version();

/// One compilation, with no cache. Throws an Error that holds the compiler's log.
Cubin run_nvrtc(const plan::KernelSource& source, const std::vector<std::string>& flags, const Headers& replaced);

}  // namespace fusemm::cuda
