#pragma once

#include <cstdint>

#include "kernels/gemm/common/tile_grid.cuh"

namespace fusemm::native {

/// What a tile's partial sums cost, in stages of the main loop.
struct PartialSumCosts {
  double sending = 0;  ///< To their helper.
  double transit = 0;  ///< From then until the owner can have them.
  double adding = 0;   ///< To the owner.
};

struct LastWave {
  device::StreamK plan{};  ///< With no helpers where sharing gains nothing.
  double steps = 0;        ///< How long the wave lasts.
};

/// For tiles that are not shared.
device::StreamK whole_tiles(int64_t tiles);

/// The quickest way to share the last wave among `clusters`.
LastWave share_last_wave(int64_t tiles, int64_t clusters, int64_t k_steps, const PartialSumCosts& costs);

}  // namespace fusemm::native
