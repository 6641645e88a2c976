#pragma once

#include <algorithm>

#include "plan/family.h"

namespace fusemm::cublaslt {

#ifdef FUSEMM_CPU_ONLY
inline plan::Offer offer(const plan::Request&) {
  return plan::Offer::refuse("fusemm was built without CUDA's headers");
}
#else
/// Runs a matmul as one cuBLASLt call, if its epilogue is on that library's menu.
plan::Offer offer(const plan::Request& request);
#endif

/// The library has s8 matmuls with an s32 result only for K-major operands, however small.
inline bool has_s32_result(const plan::Matmul& matmul, const plan::Access& /*data*/) {
  const auto is_s32 = [](const plan::Store& store) { return store.access.dtype == DType::S32; };
  return matmul.compute == DType::S8 && std::ranges::any_of(matmul.epilogue.stores, is_s32);
}

inline plan::Family family(const plan::Target& target) {
  const auto on_hopper = [](const plan::Matmul& matmul, const plan::Access& data) {
    return has_s32_result(matmul, data) || plan::repays_transposing(matmul, data);
  };
  return {.offer = offer,
          .transposes = target.is_hopper() ? +on_hopper : has_s32_result,
          .has_fixed_epilogues = true,
          .needs_stored_scales = true};
}

}  // namespace fusemm::cublaslt
