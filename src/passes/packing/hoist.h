#pragma once

#include <functional>

#include "plan/backend.h"

namespace fusemm::passes {

/// For a back end that can only multiply by an f32 scalar in memory. Where `offer` refuses a matmul, a small map step
/// before it computes each scalar that its epilogue multiplies by, and the reciprocal of each that it divides by.
/// Block scales are likewise copied into a plan::ScaleTable.
void hoist_scalars(plan::Plan& plan, const plan::Target& target,
                   const std::function<plan::Offer(const plan::Request&)>& offer);

}  // namespace fusemm::passes
