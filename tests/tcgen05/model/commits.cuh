// A commit arrives at the real barrier, but only once a warp is kept waiting for it, and its products are computed.
#pragma once

#include "tests/tcgen05/model/products.cuh"

namespace fusemm::device::tcgen05::model {

/// A wait knows only a parity. If two phases may end before a warp looks, it may wait for ever.
DEVICE void require_no_overtaking(bool holds) {
  require(holds, MODEL_RULE("a commit may overtake a wait for the phase before, which needs that wait and sync_block"));
}

DEVICE Signal& signal_of(Barrier& barrier) {
  uint32 index = 0;
  while (books().signals[index].barrier != nullptr && books().signals[index].barrier != &barrier)
    require(++index < kMaxBarriers, MODEL_RULE("not modelled: so many barriers"));
  books().signals[index].barrier = &barrier;
  return books().signals[index];
}

OUTLINED void issue_commit(Barrier& barrier) {
  const Lock lock;
  take_turn_to_issue();
  Signal& signal = signal_of(barrier);
  const bool is_alone = this_warp().epoch >= signal.safe_from || signal.waiters == 1u << warp_number();
  require_no_overtaking(signal.issued <= this_warp().known && is_alone);
  signal.issued = ++books().issued;
  operation(signal.issued) = {};
}

/// Every commit whose products are done arrives.
DEVICE void deliver_arrivals() {
  uint32 computed = books().issued;
  for (const Quarter& quarter : books().quarters) computed = least(computed, quarter.computed);
  ROLLED
  for (Signal& signal : books().signals) {
    if (signal.arrived == signal.issued || signal.issued > computed) continue;
    Barrier& barrier = *static_cast<Barrier*>(signal.barrier);
    const bool before = barrier.is_complete(0);
    barrier.arrive();
    require(barrier.is_complete(0) != before, MODEL_RULE("not modelled: a commit that does not complete a phase"));
    signal.arrived = signal.issued;
  }
}

/// Our warp's wait has returned. With a stale parity, that tells it nothing.
DEVICE void learn_from(Signal& signal) {
  Warp& warp = this_warp();
  if (signal.arrived <= warp.known) return;
  require_no_overtaking(signal.arrived == signal.issued);
  warp.known = signal.arrived;
  signal.waiters = (signal.safe_from > warp.epoch ? signal.waiters : 0) | 1u << warp_number();
  signal.safe_from = warp.epoch + 1;
}

/// The operations of one quarter that a warp has claimed. None if `last` is 0.
struct Share {
  uint32 quarter, first, last;
};

DEVICE Share claim_share(const Signal& signal) {
  ROLLED
  for (uint32 number = 0; number < kWarps; ++number) {
    Quarter& quarter = books().quarters[number];
    if (quarter.is_busy || quarter.computed >= signal.issued) continue;
    quarter.is_busy = true;
    return {number, quarter.computed + 1, signal.issued};
  }
  return {};
}

DEVICE void compute_share(const Share& share) {
  ROLLED
  for (uint32 number = share.first; number <= share.last; ++number) {
    if (operation(number).d_cells.groups != 0) compute(operation(number), share.quarter);
  }
  once_locked([&] {
    books().quarters[share.quarter] = {.computed = share.last, .is_busy = false};
    deliver_arrivals();
  });
}

/// Any one warp can do all the work, since the others may never wait.
OUTLINED void finish_commit(Barrier& barrier, uint32 parity) {
  meet(Call::kWaitForCommit, barrier.address(), parity);
  const auto from_first = [](uint32 value) { return __shfl_sync(kAllLanes, value, 0); };
  retry(MODEL_RULE("a wait for a phase that never completes"), [&] {
    bool is_complete = false;
    Share share{};
    once_locked([&] {
      Signal& signal = signal_of(barrier);
      is_complete = barrier.is_complete(parity);
      if (is_complete) return learn_from(signal);
      share = claim_share(signal);
    });
    share = {from_first(share.quarter), from_first(share.first), from_first(share.last)};
    if (share.last != 0) compute_share(share);
    return from_first(is_complete) != 0;
  });
}

}  // namespace fusemm::device::tcgen05::model
