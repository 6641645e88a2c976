#pragma once

#include <array>
#include <optional>
#include <span>

#include "plan/plan.h"

namespace fusemm::plan {

/// The layout in which cuBLASLt reads one operand's f32 block scales. Blocks of 1x128 lie as [K/128][rows], and blocks
/// of 128x128 as [rows/128][K/128, rounded up to 4].
struct ScaleTable {
  static constexpr int64_t kBlock = 128;

  int64_t block_rows = 1;
  std::vector<Term> terms;  ///< Over (row, k).
  int64_t elements = 0;

  bool holds(const Access& scale, std::span<const Buffer> buffers) const;
};

/// Those for `a` and for `b`, if both have scales that such tables can hold. At most one has blocks of 128x128.
std::optional<std::array<ScaleTable, 2>> scale_tables_for(const Matmul& matmul);

}  // namespace fusemm::plan
