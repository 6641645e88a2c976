#pragma once

#include "plan/packing.h"

namespace fusemm::native {

/// The layout of packed 4-bit weights. It is private: files hold only the logical form.
///
/// Codes lie in units of 64 rows x 64 deep, rows before depth, so a tile's stage is a few long runs. Within a unit each
/// of a warpgroup's 128 threads finds its share in 16 adjacent bytes, in the order of wgmma's register operand for the
/// activations' type. A thread's two rows are adjacent ones, so that it ends up with adjacent results.
struct FragmentOrder {
  static constexpr int64_t kUnitRows = 64, kUnitDepth = 64;

  int64_t batch = 1;  ///< 1 if all batches share the weights.
  int64_t rows = 0, depth = 0;
  bool fp8_activations = false;

  int64_t row_units() const { return ceil_div(rows, kUnitRows); }
  int64_t depth_units() const { return ceil_div(depth, kUnitDepth); }
  /// With the padding to whole units.
  int64_t elements() const { return batch * row_units() * depth_units() * kUnitRows * kUnitDepth; }
  /// Over (batch, row, depth).
  std::vector<plan::Term> terms() const;
  plan::Arrangement arrangement() const;
};

}  // namespace fusemm::native
