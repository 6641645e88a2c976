#pragma once

#include "plan/plan.h"

namespace fusemm::plan {

/// Throws an Error, naming the step and the value, unless the plan keeps what plan.h, expression.h and access.h state.
/// The float operands of a pointwise value may differ in width from it and from each other; its integer ones may not.
/// Loads at run-time offsets, and overlaps between different stores, are taken on trust.
void verify(const Plan& plan);

}  // namespace fusemm::plan
