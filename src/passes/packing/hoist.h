#pragma once

#include <functional>

#include "plan/plan.h"

namespace fusemm::passes {

/// For a back end that can only multiply by an f32 scalar in memory. Unless it `takes` a matmul as it is, a small map
/// step before it computes each scalar that its epilogue multiplies by, and the reciprocal of each that it divides by.
/// Block scales are likewise copied into a plan::ScaleTable.
void hoist_scalars(plan::Plan& plan, const std::function<bool(const plan::Step&, const plan::Plan&)>& takes);

}  // namespace fusemm::passes
