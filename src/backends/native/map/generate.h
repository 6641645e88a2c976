#pragma once

#include "backends/native/map/tiling.h"
#include "support/integers.h"

namespace fusemm::native {

struct MapKernel {
  plan::KernelSource source;  ///< Its one parameter is the emitter's ArgumentList.
  int64_t blocks = 1;
  int64_t state_bytes = 0;
};

/// Writes the kernel for a map's body, out of the parts in kernels/map/kernel.cuh.
MapKernel generate_map(Emitter& emitter, const MapTiling& tiling, const plan::Request& request);

/// A map as a part of another kernel.
struct PrologueCode {
  std::string text;  ///< `namespace prologue`, with the `struct Map` that kernels/gemm/sm90/prologue.cuh runs.
  ArgumentList arguments;
  int64_t tile_rows = 1, tiles_across = 1;

  int64_t tiles(int64_t rows) const { return ceil_div(rows, tile_rows) * tiles_across; }
};

/// For the first `threads` threads of a block. Throws if the map does not suit.
PrologueCode generate_prologue(const plan::Map& map, std::span<const plan::Buffer> buffers, int threads);

}  // namespace fusemm::native
