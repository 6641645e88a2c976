// The kernel for few tokens, where time is the weights' bytes over the memory's speed. Weights take wgmma's left side
// and tokens its right, which can be as narrow as 8. Each block streams one strip of weights once; where strips are
// fewer than SMs, a cluster splits the depth. Two blocks fit on an SM, so the next kernel's weights are already
// arriving while this one ends.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/gemm/sm90/exchange.cuh"
#include "kernels/gemm/sm90/loader.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"

namespace fusemm::device {

template <class C, class E>
DEVICE void streamed(const OperandMaps<C>& operands, const Schedule& schedule, const typename E::Arguments& arguments) {
  constexpr int kConsumerWarps = C::kConsumers * 4;
  struct Shared {
    RingBarriers ring;
    ExchangeBarriers exchange;
    Barrier vectors_ready;
    typename C::Scales::Pages scales;
    TileVectors<E, C::kRight, C::Left::kPartRows> vectors;
  };
  static_assert(sizeof(Shared) <= C::kHeaderBytes && Ring<C>::kStageBytes == C::kStageBytes);

  char* const memory = shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  char* const ring_memory = memory + C::kHeaderBytes;
  const Placement place(schedule);
  const typename C::Jobs::Table no_table;
  const typename C::Jobs jobs{place, no_table};
  Ring<C> ring(shared.ring, ring_memory, place);
  typename C::Scales scales(shared.scales);
  const int warp = warp_index();

  if (schedule.handover_steps == 0) allow_next_kernel();
  if (warp == 3 && is_elected()) shared.ring.template init<C>(place.team() * kConsumerWarps);
  if (warp == 1 && is_elected()) {
    C::Left::prepare(operands.left);
    C::Right::prepare(operands.right);
    shared.exchange.init(place.split());
    shared.vectors_ready.init(kVectorThreads);
    shared.scales.init();
  }
  const Work work = jobs.work(cluster_index());
  Loader<C> loader(operands, jobs, work);
  const Tile tile = work.tile<C>();
  publish_barriers(place.team() * place.split());

  if (warp >= kConsumerWarps) {
    shrink_registers<C::kProducerRegisters>();
    if (warp == kConsumerWarps) {
      if (is_elected()) {
        loader.fill_early(ring);
        loader.run(ring);
      }
    } else {
      const int thread = threadIdx.x - 32 * (kConsumerWarps + 1);
      scales.supply(arguments, schedule, work, thread);
      wait_for_previous_kernel();
      shared.vectors.fill(arguments, tile, thread, kVectorThreads);
      shared.vectors_ready.arrive();
    }
  } else {
    grow_registers<C::kConsumerRegisters>();
    wait_for_previous_kernel();
    Sums<C> sums;
    multiply(sums, ring, scales, warp / 4, work.steps);

    const Exchange<C, E::kBlockMaxima == 0 ? 1 : 2> exchange(shared.exchange, ring_memory + schedule.exchange_offset,
                                                             place, least(C::kRight, arguments.rows - tile.row));
    exchange.share(sums, warp);

    shared.vectors_ready.wait(0);
    EpilogueRunner<E> epilogue(arguments);
    ROLLED
    for (int i = warp; i < exchange.patches(); i += kConsumerWarps)
      epilogue.run(tile, shared.vectors, exchange.patch(i));
    epilogue.finish(32 * kConsumerWarps);
  }
}

}  // namespace fusemm::device
