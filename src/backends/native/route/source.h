#pragma once

#include <vector>

#include "backends/native/codegen/arguments.h"

namespace fusemm::native {

/// A route step's kernel (kernels/route). It takes a RouteShares, and then the arguments of each stage.
struct RouteKernel {
  plan::KernelSource source;
  std::vector<ArgumentList> arguments;
  std::vector<int64_t> blocks;  ///< Of the sequence of stages, and then of each map beside it.
};

/// Throws if a stage does not suit.
RouteKernel generate_route(const plan::Route& route, const plan::Request& request);

}  // namespace fusemm::native
