#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "plan/target.h"

namespace fusemm::passes {

/// Why no back end takes a matmul.
struct Refusal {
  std::string reason;            ///< Empty if one does.
  bool blames_epilogue = false;  ///< A library would take it, but not keep the epilogue's numerics.
};

struct FuseOptions {
  plan::Target target;
  /// The indices of the parameters that are weights. Only prepare steps read them.
  std::vector<int> constants;
  /// Replaces the precision of every matmul of FP8 operands.
  std::optional<Precision> precision;
  /// Packs 4-bit weights K-major like all others, which is the only layout that the vendors' libraries read.
  bool plain_weights = false;
  /// Transposes operands into K-major for every matmul of s8 with an s32 result, however small.
  bool transposes_int8 = false;
  /// A matmul that is refused is fused with less, if it is gated, reduces blocks or has its epilogue blamed.
  std::function<Refusal(const plan::Step&, const plan::Plan&)> refusal;
};

}  // namespace fusemm::passes
