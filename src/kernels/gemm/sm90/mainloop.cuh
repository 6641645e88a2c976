#pragma once

#include "kernels/gemm/sm90/dense_mainloop.cuh"
#include "kernels/gemm/sm90/int4_mainloop.cuh"

namespace fusemm::device {

/// Hands a job's stages and scales back unread.
template <class C>
DEVICE void sit_out(Ring<C>& ring, typename C::Scales& scales, int steps) {
  ROLLED
  for (int step = 0; step < steps; ++step, ring.advance()) {
    scales.skip(step);
    ring.wait_until_full();
    ring.release(ring.stage());
  }
}

/// Consumes `steps` stages into one warpgroup's sums, by the loop that suits the operands.
template <class C>
DEVICE void multiply(Sums<C>& sums, Ring<C>& ring, typename C::Scales& scales, int warpgroup, int steps) {
  const int first_row = warpgroup * kBlockRows;
  if (C::kGroups > 0 && steps == 0) {
    clear(sums.chunks);
  } else if (kSparesWarpgroups<C> && !ring.has_tokens_for(warpgroup)) {
    clear(sums.chunks);
    sit_out(ring, scales, steps);
  } else if constexpr (C::Left::kInRegisters) {
    Int4Mainloop<C>::run(sums, ring, first_row, steps);
  } else if constexpr (!kSame<typename C::Scales, NoBlockScales>) {
    multiply_scaled(sums, ring, scales, first_row, steps);
  } else if constexpr (C::kPromoted) {
    multiply_promoted(sums, ring, first_row, steps);
  } else {
    multiply_chained(sums, ring, first_row, steps);
  }
}

}  // namespace fusemm::device
