#pragma once

#include "kernels/gemm/sm90/dense_mainloop.cuh"
#include "kernels/gemm/sm90/mixed_input_mainloop.cuh"

namespace fusemm::device {

/// Hands a work tile's stages and scales back unread.
template <class C>
DEVICE void sit_out(Pipeline<C>& pipeline, typename C::Scales& scales, int steps) {
  ROLLED
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    scales.skip(step);
    pipeline.wait_until_full();
    pipeline.release(pipeline.stage());
  }
}

/// Consumes so many stages into one warpgroup's accumulators, by the loop that suits the operands.
template <class C>
DEVICE void multiply(Accumulators<C>& acc, Pipeline<C>& pipeline, typename C::Scales& scales, const auto& arguments,
                     int warpgroup, int steps, int width) {
  const int first_row = warpgroup * kWgmmaM;
  if (C::kExperts > 0 && steps == 0) {
    clear(acc.fragments);
  } else if (kSparesWarpgroups<C> && !pipeline.has_tokens_for(warpgroup)) {
    clear(acc.fragments);
    sit_out(pipeline, scales, steps);
  } else if constexpr (C::A::kInRegisters) {
    MixedInputMainloop<C>::run(acc, pipeline, arguments, first_row, steps);
  } else if constexpr (!kSame<typename C::Scales, NoBlockScales>) {
    multiply_scaled(acc, pipeline, scales, first_row, steps);
  } else if constexpr (C::kPromoted) {
    multiply_promoted(acc, pipeline, first_row, steps, width);
  } else {
    multiply_chained(acc, pipeline, first_row, steps, width);
  }
}

}  // namespace fusemm::device
