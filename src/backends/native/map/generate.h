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

/// A map as a part of another kernel, which calls it tile by tile.
struct GuestMap {
  /// A namespace with a `struct Map`, which has Arguments, kThreads, kTileColumns, and the functions
  /// `tiles_down(p)`, `tiles_across(p)` and `tile(p, index, exchange)`. Tiles are counted row by row.
  std::string text;
  ArgumentList arguments;
  int64_t tile_rows = 1, tiles_across = 1;

  int64_t tiles(int64_t rows) const { return ceil_div(rows, tile_rows) * tiles_across; }
};

/// In the namespace `name`, for the first `threads` threads of a block. Unless `strip` is 0, whole tiles make up every
/// so many columns. Throws if the map does not suit.
GuestMap generate_guest(std::string_view name, const plan::Map& map, const plan::Request& request, int threads,
                        int strip = 0);

}  // namespace fusemm::native
