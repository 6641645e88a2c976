#pragma once

#include "plan/packing.h"

namespace fusemm::native {

/// The layout of weights that are decoded in registers. It is private: files hold only the logical form.
///
/// Codes lie in units of 64 rows and 2 KB, rows before K, so a tile's stage is a few long runs. Within a unit each of
/// 128 threads finds its share in 16 adjacent bytes, in the order of the A fragments that wgmma and mma.sync take for
/// the activations' type. A thread's two rows are adjacent ones, so that it ends up with adjacent results.
struct FragmentOrder {
  static constexpr int64_t kUnitRows = 64, kUnitBytes = 2048;

  int64_t batch;  ///< 1 if all batches share the weights.
  int64_t rows, k;
  int code_bits, activation_bits;  ///< The latter is twice or four times the former.

  static FragmentOrder of(const plan::WeightUse& use) {
    return {use.batch, use.n, use.k, bits_of(use.weights.codes), bits_of(use.activations.codes)};
  }

  int64_t unit_k() const { return 8 * kUnitBytes / kUnitRows / code_bits; }
  int64_t row_units() const { return ceil_div(rows, kUnitRows); }
  int64_t k_units() const { return ceil_div(k, unit_k()); }
  /// With the padding to whole units.
  int64_t elements() const { return batch * row_units() * k_units() * kUnitRows * unit_k(); }
  /// Over (batch, row, k).
  std::vector<plan::Term> terms() const;
  plan::Arrangement arrangement() const;
};

}  // namespace fusemm::native
