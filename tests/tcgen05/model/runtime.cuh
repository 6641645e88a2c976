// How the model traps, waits, and finds and guards a block's state.
#pragma once

#include "tests/tcgen05/model/machine.cuh"
#include "tests/tcgen05/model/state.cuh"

/// The cycles after which a wait counts as a deadlock.
#ifndef FUSEMM_MODEL_PATIENCE
#define FUSEMM_MODEL_PATIENCE 8'000'000'000
#endif

namespace fusemm::device::tcgen05::model {

/// A NaN as f32, and two as f16 or bf16.
inline constexpr uint32 kPoison = 0x7fff7fff;

DEVICE Memory& all_memory() { return *reinterpret_cast<Memory*>(FUSEMM_MODEL_MEMORY); }

/// Only the first thread reports. The others give it the time to, since a trap would end it too.
OUTLINED void trap(const char* rule) {
  if (atomicExch(&all_memory().has_trapped, 1u) == 0) __assertfail(rule, "tests/tcgen05/model", 0, "trap", 1);
  for (const int64 start = clock64(); clock64() - start < FUSEMM_MODEL_PATIENCE;) __nanosleep(1000);
  __trap();
}

DEVICE void require(bool holds, const char* rule) {
  if (!holds) trap(rule);
}

DEVICE void forbid(const char* problem) { require(problem == nullptr, problem); }

template <class Attempt>
DEVICE void retry(const char* rule, Attempt succeeds) {
  for (const int64 start = clock64(); !succeeds(); __nanosleep(1000))
    require(clock64() - start < FUSEMM_MODEL_PATIENCE, rule);
}

DEVICE uint32 read_afresh(const uint32& word) { return *static_cast<const volatile uint32*>(&word); }

struct Anchor {
  Sm* sm;
  Block* block;
  uint32 next_ticket, served_ticket;
};

DEVICE Anchor& anchor() { return *static_cast<Anchor*>(block_scratch()); }
DEVICE Books& books() { return anchor().block->books; }
DEVICE uint32 warp_number() { return threadIdx.x / 32; }
DEVICE Warp& this_warp() { return books().warps[warp_number()]; }
DEVICE Operation& operation(uint32 number) { return anchor().block->operations[number % kMaxOperations]; }
DEVICE uint32& at(const Cell& cell) { return anchor().sm->cells[cell.column][cell.lane]; }

/// Gives one thread the block's books. It serves in turn, so that warps that poll cannot starve the one that issues.
class Lock {
 public:
  DEVICE Lock() : ticket_(atomicAdd(&anchor().next_ticket, 1u)) {
    while (read_afresh(anchor().served_ticket) != ticket_) __nanosleep(20);
    __threadfence_block();
  }
  Lock(const Lock&) = delete;
  DEVICE ~Lock() {
    __threadfence_block();
    atomicExch(&anchor().served_ticket, ticket_ + 1);
  }

 private:
  uint32 ticket_;
};

/// The first thread of a whole warp does `work`, after all that the others have done and before all that they will.
template <class Work>
DEVICE void once_locked(Work work) {
  __syncwarp();
  if (lane_index() == 0) {
    const Lock lock;
    work();
  }
  __syncwarp();
}

enum class Call { kAllocate, kStop, kDeallocate, kLoad, kStore, kWaitForCommit, kWaitForLoads, kWaitForStores, kSync };

/// Starts a call that a whole warp must make, with the same operands.
OUTLINED void meet(Call call, uint32 first = 0, uint32 second = 0) {
  // The rest may only be late. If they never came, __syncwarp would hang.
  if (__activemask() != kAllLanes) {
    uint32& arrivals = this_warp().arrivals;
    const uint32 all = atomicAdd(&arrivals, 1u) / 32 * 32 + 32;
    retry(MODEL_RULE("only part of a warp makes a call"), [&] { return read_afresh(arrivals) >= all; });
  }
  __syncwarp();
  const auto is_shared = [](uint32 value) { return __shfl_sync(kAllLanes, value, 0) == value; };
  require(is_shared(static_cast<uint32>(call)), MODEL_RULE("only part of a warp makes a call"));
  require(is_shared(first) & is_shared(second), MODEL_RULE("the threads of a warp give different operands"));
}

}  // namespace fusemm::device::tcgen05::model
