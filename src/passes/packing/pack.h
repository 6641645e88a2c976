#pragma once

#include "passes/fusion/options.h"

namespace fusemm::passes {

/// Moves run steps off the constant parameters, gives operands the layouts that the kernels ask for, and puts
/// the buffers in their final order.
void pack(plan::Plan& plan, const FuseOptions& options);

}  // namespace fusemm::passes
