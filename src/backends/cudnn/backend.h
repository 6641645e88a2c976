#pragma once

#include "plan/family.h"

namespace fusemm::cudnn {

#if defined(FUSEMM_CPU_ONLY) || defined(FUSEMM_NO_CUDNN)
inline plan::Offer offer(const plan::Request&) {
  return plan::Offer::refuse("fusemm was built without cuDNN's headers");
}
#else
/// Runs a matmul as one cuDNN graph, with pointwise work before and after it.
plan::Offer offer(const plan::Request& request);
#endif

inline plan::Family family(const plan::Target& target) {
  return {.offer = offer,
          .transposes = target.is_hopper() ? plan::repays_transposing : nullptr,
          .has_fixed_epilogues = true};
}

}  // namespace fusemm::cudnn
