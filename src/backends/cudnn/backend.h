#pragma once

#include "plan/backend.h"

namespace fusemm::cudnn {

#if defined(FUSEMM_CPU_ONLY) || defined(FUSEMM_NO_CUDNN)
inline plan::Offer offer(const plan::Request&) {
  return plan::Offer::refuse("fusemm was built without cuDNN's headers");
}
#else
/// Runs a matmul as one cuDNN graph, with pointwise work before and after it.
plan::Offer offer(const plan::Request& request);
#endif

}  // namespace fusemm::cudnn
