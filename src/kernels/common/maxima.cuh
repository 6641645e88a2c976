// Maxima over the whole grid. Blocks raise slots of the state buffer; the last block to finish reads them out and
// leaves them zero again. Its first word counts the finished blocks.
#pragma once

#include "kernels/common/math.cuh"

namespace fusemm::device {

/// Orders floats as unsigned integers, with NaN on top and every number above an untouched slot's zero.
DEVICE uint32 ordered_key(float value) {
  const uint32 bits = __float_as_uint(value);
  if (isnan(value)) return 0xffffffff;
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE void raise_maximum(uint32* slot, float value) { atomicMax(slot, ordered_key(value)); }

DEVICE float take_maximum(uint32* slot) {
  const uint32 key = __ldcg(slot);
  *slot = 0;
  if (key == 0) return negative_infinity();
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

/// The maximum over the lanes whose numbers differ from ours only in the bits of `Lanes`.
template <int Lanes>
DEVICE float maximum_across(float value) {
  UNROLL
  for (int bit = 1; bit < 32; bit *= 2) {
    if (Lanes & bit) value = maximum(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

/// Called by the first `threads` threads of each of `blocks` blocks. True for all of them in the block that comes last,
/// which then sees what the others wrote. The counter is zero before and after.
DEVICE bool is_last_to_arrive(uint32* counter, uint32 blocks, int threads) {
  constexpr int kBarrier = 15;
  sync_threads(kBarrier, threads);
  uint32 last = 0;
  if (threadIdx.x == 0) {
    const uint32 others = blocks - 1;
    uint32 before;  // `inc` wraps to zero after `others`.
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(others) : "memory");
    last = before == others;
  }
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "+r"(last)
               : "n"(kBarrier), "r"(threads)
               : "memory");
  return last != 0;
}

DEVICE bool is_last_block(uint32* state, int threads) {
  return is_last_to_arrive(state, gridDim.x * gridDim.y * gridDim.z, threads);
}

}  // namespace fusemm::device
