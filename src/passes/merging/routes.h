#pragma once

#include "passes/fusion/options.h"
#include "plan/plan.h"

namespace fusemm::passes {

/// Joins the small steps around a top-k or a sort into one route step.
void merge_routes(plan::Plan& plan, const FuseOptions& options);

}  // namespace fusemm::passes
