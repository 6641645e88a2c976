// The stages of a route step. Each has `run(p, block, blocks)`, which every thread of so many blocks calls.
#pragma once

#include "kernels/map/kernel.cuh"
#include "kernels/route/sort.cuh"
#include "kernels/route/top_k.cuh"

namespace fusemm::device {

/// For a generated map (backends/native/map/generate.h).
template <class M>
struct MapStage {
  static DEVICE void run(const typename M::Arguments& p, uint32 block, uint32 blocks) {
    const uint32 tiles = M::tiles_down(p) * M::tiles_across(p);
    ROLLED
    for (uint32 tile = block; tile < tiles; tile += blocks) M::tile(p, tile, OwnExchange());
  }
};

}  // namespace fusemm::device
