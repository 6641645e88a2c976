// Prefetches that are spread out in time. In a burst, the few loads that everyone waits for would queue behind them.
#pragma once

#include "kernels/common/base.cuh"

namespace fusemm::device {

/// Calls `prefetch(i)` for i from `first` to `end`, `cycles` apart and after `delay`, until `is_over()`.
DEVICE void pace(int first, int end, uint32 delay, uint32 cycles, auto is_over, auto prefetch) {
  const auto now = [] { return static_cast<uint32>(clock64()); };
  uint32 due = now() + delay;
  ROLLED
  while (first < end && !is_over()) {
    if (static_cast<int>(now() - due) < 0) {
      __nanosleep(40);
    } else {
      prefetch(first++);
      due += cycles;
    }
  }
}

}  // namespace fusemm::device
