#pragma once

#include "passes/fusion/options.h"
#include "plan/plan.h"

namespace fusemm::passes {

/// Spares launches: maps after a matmul join its epilogue, and in a plan with a norm and few tokens, the map before it
/// becomes its prologue. With few tokens, the map after a grouped matmul becomes its combine, and routing one step.
/// The prepare steps stay as they are, so a packing serves token counts that merge and those that do not.
void merge_steps(plan::Plan& plan, const FuseOptions& options);

}  // namespace fusemm::passes
