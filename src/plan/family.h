#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "plan/backend.h"
#include "plan/packing.h"

namespace fusemm::plan {

/// Matmul kernels that read their operands in the same layouts, and what fusion must know of them on one GPU.
struct Family {
  std::vector<std::string_view> kernels;  ///< The names with which their texts start.
  Backend offer = nullptr;
  /// Its own layout for a constant weight, or why it has none. A weight that no family claims is packed K-major.
  std::variant<Packing, std::string> (*packing)(const WeightUse&) = nullptr;
  /// Whether an operand that is neither constant nor K-major is to be transposed on every run.
  bool (*transposes)(const Matmul&, const Access&) = nullptr;
  bool has_paired_b = false;
  bool has_block_sums = false;
  /// It has a menu of epilogues, so it may refuse one that is plain pointwise work.
  bool has_fixed_epilogues = false;
  /// It multiplies only by f32 scales in memory, so earlier steps must compute those.
  bool needs_stored_scales = false;
};

}  // namespace fusemm::plan
