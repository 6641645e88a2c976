#pragma once

#include <span>

#include "plan/plan.h"

namespace fusemm::plan {

/// Throws an Error, naming the step and the value, unless the plan keeps what plan.h, expression.h and access.h state.
/// The float operands of a pointwise value may differ in width from it and from each other; its integer ones may not.
/// Loads at run-time offsets, and overlaps between different stores, are taken on trust.
void verify(const Plan& plan);

/// Whether one matmul keeps those rules, whatever the other steps are.
bool is_valid(const Matmul& matmul, std::span<const Buffer> buffers);

}  // namespace fusemm::plan
