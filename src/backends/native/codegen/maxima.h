#pragma once

#include <string>
#include <vector>

#include "backends/native/codegen/emitter.h"

namespace fusemm::native {

/// An expression's grid maxima and what follows from them (kernels/common/maxima.cuh).
class GridMaxima {
 public:
  /// In a map a reduction over exactly Column is done inside one block, and is not among them.
  GridMaxima(const Emitter& emitter, bool has_row_reductions);

  /// The Reduce values. Maximum n in the generated code is the n-th of them.
  const std::vector<plan::ValueId>& values() const { return values_; }
  /// Whether a value is known only at the end. `finish` does the stores of those.
  bool is_late(plan::ValueId id) const { return late_[id]; }
  int64_t state_bytes() const;

  /// The members Maximum, kMaxima, keeps(n), slot(p, n, batch, row, column) and finish(p, thread, threads).
  std::string members(Emitter& emitter) const;

 private:
  std::string finish(Emitter& emitter, plan::Axes kept) const;

  std::vector<plan::ValueId> values_;
  std::vector<plan::Axes> kept_;
  std::vector<plan::Access> slots_;  ///< Into the state buffer.
  std::vector<bool> late_;
  bool is_wide_ = false;  ///< They are all S64, or else all F32.
  int64_t words_ = 1;     ///< The first counts blocks.
};

}  // namespace fusemm::native
