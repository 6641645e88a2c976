// Lets the blocks that share a sequence also share its merge. The last few to arrive wait for the rest, and take one
// slice each. Nothing promises that the rest are running, so a block's patience is limited: if one gives up, the last
// to arrive takes all slices.
#pragma once

#include "kernels/common/base.cuh"

namespace fusemm::device::attention {

/// One thread of each block has one. The counter is zero before and after.
class Rendezvous {
 public:
  struct Slices {
    int begin, end;
  };

  DEVICE Rendezvous(uint32* counter, int blocks, int slices) : counter_(counter), blocks_(blocks), slices_(slices) {}

  /// A block that gets any slice sees what all wrote before they arrived.
  DEVICE Slices arrive() {
    uint32 state;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(state) : "l"(counter_) : "memory");
    const int slice = blocks_ - ++state % kDeparture;
    if (slice >= slices_) return {};
    for (int polls = 0; state % kDeparture < blocks_ && state < kGivenUp; ++polls) {
      if (polls >= kPatience) atomicCAS(counter_, state, state | kGivenUp);
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(state) : "l"(counter_) : "memory");
    }
    before_departure_ = atomicAdd(counter_, kDeparture);
    if (state < kGivenUp) return {slice, slice + 1};
    return {0, slice == 0 ? slices_ : 0};
  }

  /// Apart from `arrive`, so that the merge need not wait for that one's last answer.
  DEVICE void leave() const {
    if (before_departure_ % kGivenUp / kDeparture == slices_ - 1) *counter_ = 0;
  }

 private:
  /// The counter holds the arrivals, above them the departures of those with a slice, and then a flag.
  static constexpr uint32 kDeparture = 1 << 12, kGivenUp = 1 << 24;
  static constexpr int kPatience = 256;  ///< Trips to L2, so about 0.1 ms.

  uint32* const counter_;
  const int blocks_, slices_;  ///< At least 2 of each.
  uint32 before_departure_ = 0;
};

}  // namespace fusemm::device::attention
