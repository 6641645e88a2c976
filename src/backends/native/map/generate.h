#pragma once

#include "backends/native/map/tiling.h"

namespace fusemm::native {

struct MapKernel {
  plan::KernelSource source;  ///< Its one parameter is the emitter's ArgumentList.
  int64_t blocks = 1;
  int64_t state_bytes = 0;
};

/// Writes the kernel for a map's body, out of the parts in kernels/map/kernel.cuh.
MapKernel generate_map(Emitter& emitter, const MapTiling& tiling, const plan::Request& request);

}  // namespace fusemm::native
