#pragma once

#include <memory>
#include <string>

#include "plan/backend.h"

namespace fusemm::cuda {

struct Cubin {
  std::string entry;
  std::string code;
  std::string log;          ///< NVRTC's and ptxas' report: registers, spills, warnings.
  bool from_cache = false;  ///< Whether this process read it from the disk cache.
};

/// Compiles with NVRTC, or finds the result in memory or in the disk cache. Needs no GPU and is thread-safe.
/// The source may include the headers of src/kernels as "kernels/NAME.cuh".
std::shared_ptr<const Cubin> compile(const plan::KernelSource& source, const plan::Target& target);

/// How many times this process has run NVRTC.
int64_t compilation_count();

}  // namespace fusemm::cuda
