#pragma once

#include "plan/backend.h"

namespace fusemm::native {

/// Our own kernels: `tiled` and `streamed` on Hopper, `portable` for every other matmul, and `map`.
plan::Offer offer(const plan::Request& request);

}  // namespace fusemm::native
