#pragma once

#include "plan/backend.h"

namespace fusemm::cublaslt {

#ifdef FUSEMM_CPU_ONLY
inline plan::Offer offer(const plan::Request&) {
  return plan::Offer::refuse("fusemm was built without CUDA's headers");
}
#else
/// Runs a matmul as one cuBLASLt call, if its epilogue is on that library's menu.
plan::Offer offer(const plan::Request& request);
#endif

}  // namespace fusemm::cublaslt
