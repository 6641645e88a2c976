#pragma once

#include "plan/backend.h"

namespace fusemm::cudnn {

#ifdef FUSEMM_CPU_ONLY
inline plan::Offer offer(const plan::Request&) {
  return plan::Offer::refuse("fusemm was built without CUDA's headers");
}
#else
/// Runs a product as one cuDNN graph, with pointwise work before and after it.
plan::Offer offer(const plan::Request& request);
#endif

}  // namespace fusemm::cudnn
