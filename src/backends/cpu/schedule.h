#pragma once

#include <vector>

#include "plan/expression.h"

namespace fusemm::cpu {

/// One walk over the points of `axes`. Values that several sweeps need are computed again, not kept.
struct Sweep {
  plan::Axes axes = plan::kAllAxes;
  std::vector<plan::ValueId> values;      ///< In order. Any reduction but a block's is already finished.
  std::vector<plan::ValueId> reductions;  ///< Those that take in their operand here.
  std::vector<plan::Store> stores;
};

/// The order in which an expression's reductions and stores become possible.
struct Schedule {
  /// `has_row_reductions` says whether a reduction over exactly Column is one, as it is in a map.
  Schedule(const plan::Expression& expression, bool has_row_reductions);

  /// Each row goes through these in order.
  std::vector<Sweep> early;
  /// Run once the grid maxima are known.
  std::vector<Sweep> late;
  std::vector<plan::ValueId> row_reductions;
  std::vector<plan::ValueId> grid_maxima;
};

}  // namespace fusemm::cpu
