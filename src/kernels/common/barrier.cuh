// Transaction barriers and distributed shared memory, which need sm_90.
#pragma once

#include "kernels/common/cluster.cuh"

namespace fusemm::device {

inline constexpr int64 kWatchdogCycles = 4'000'000'000;

/// The lanes that arrive at a barrier for their warp. Racecheck does not see that one can stand for all.
#ifdef FUSEMM_RACECHECK
inline constexpr int kArrivingLanes = 32;
#else
inline constexpr int kArrivingLanes = 1;
#endif

/// The same shared address in another block of the cluster.
DEVICE uint32 in_block(uint32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// True in one lane of a converged warp.
DEVICE bool is_elected() {
  uint32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Makes freshly initialized barriers known to the whole cluster. Every thread calls it.
DEVICE void publish_barriers(int cluster_size) {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (cluster_size > 1)
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// Arrives at a barrier anywhere in the cluster.
DEVICE void arrive_at(uint32 address) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
}

class Barrier {
 public:
  DEVICE uint32 address() const { return shared_address(&state_); }

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  DEVICE void arrive_in(int rank) { arrive_at(in_block(address(), rank)); }

  /// The phase then also waits for `bytes` of asynchronous writes.
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  /// Returns once the phase of this parity is complete. With -DFUSEMM_WATCHDOG a deadlock traps instead of hanging.
  DEVICE void wait(uint32 parity) {
#ifdef FUSEMM_WATCHDOG
    for (const int64 start = clock64(); !is_complete(parity);) {
      if (clock64() - start > kWatchdogCycles) __trap();
    }
#else
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     address()),
                 "r"(parity)
                 : "memory");
#endif
  }

  DEVICE bool is_complete(uint32 parity) {
    uint32 complete;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(complete)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return complete != 0;
  }

 private:
  uint64 state_;
};

/// Returns once other blocks have brought a counter in global memory to `count`, with what they wrote before.
DEVICE void await_count(const uint32* counter, uint32 count) {
  ROLLED
  for ([[maybe_unused]] const int64 start = clock64();;) {
    uint32 seen;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (seen == count) return;
#ifdef FUSEMM_WATCHDOG
    if (clock64() - start > kWatchdogCycles) __trap();
#endif
  }
}

/// Writes to another block's shared memory, and counts the bytes on its barrier.
DEVICE void send(uint32 address, uint2 words, uint32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];" ::"r"(address),
               "r"(words.x), "r"(words.y), "r"(barrier)
               : "memory");
}

DEVICE void send(uint32 address, uint4 words, uint32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(barrier)
      : "memory");
}

}  // namespace fusemm::device
