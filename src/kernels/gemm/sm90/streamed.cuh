// The kernel for few tokens, where time is the weights' bytes over the memory's speed. Weights are wgmma's A operand
// and tokens its B, which can be as narrow as 8. Each block streams one strip of weights once; where strips are fewer
// than SMs, a cluster splits K. Two blocks fit on an SM, so the next kernel's weights arrive while this one ends.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/gemm/sm90/producer.cuh"
#include "kernels/gemm/sm90/split_k.cuh"
#include "kernels/gemm/sm90/supplier.cuh"

namespace fusemm::device {

template <class C, class E, class Prologue = NoPrologue>
DEVICE void streamed(const OperandMaps<C>& operands, const Schedule& schedule, const typename E::Arguments& arguments,
                     const Prologue& prologue = {}) {
  constexpr int kConsumerWarps = C::kConsumers * 4;
  struct Shared {
    PipelineBarriers pipeline;
    SplitKBarriers reduction;
    Barrier vectors_ready;
    typename C::Scales::Buffers scales;
    TileVectors<E, C::kMmaN, C::A::kPartRows> vectors;
  };
  static_assert(sizeof(Shared) + (Prologue::kExists ? kPrologueBytes : 0) <= C::kHeaderBytes);
  static_assert(Pipeline<C>::kStageBytes == C::kStageBytes);

  char* const memory = shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  char* const pipeline_memory = memory + C::kHeaderBytes;
  const ClusterPosition place(schedule.grid);
  const typename C::Scheduler::Table no_table;
  const typename C::Scheduler scheduler{place, no_table};
  Pipeline<C> pipeline(shared.pipeline, pipeline_memory, schedule.stages, place);
  typename C::Scales scales(shared.scales);
  const int warp = warp_index();

  if (schedule.pdl_trigger_steps == 0) pdl_trigger();
  if (warp == 3 && is_elected()) shared.pipeline.template init<C>(place.multicast_blocks() * kConsumerWarps);
  if (warp == 1 && is_elected()) {
    C::A::prepare(operands.a);
    C::B::prepare(operands.b);
    shared.reduction.init(place.split());
    shared.vectors_ready.init(kVectorThreads);
    shared.scales.init();
    prologue.init();
  }
  const Work work = scheduler.work(cluster_index());
  Producer<C> producer(operands, schedule, scheduler, work);
  const Tile tile = work.tile.of_result<C>();
  publish_barriers(place.multicast_blocks() * place.split());

  if (warp >= kConsumerWarps) {
    shrink_registers<C::kProducerRegisters>();
    if (warp == kConsumerWarps) {
      if (is_elected()) {
        producer.fill_early(pipeline);
        producer.run(pipeline, prologue);
      }
    } else {
      const int thread = threadIdx.x - 32 * (kConsumerWarps + 1);
      scales.supply(arguments, schedule.grid, work, thread, prologue);
      Supplier<C>(pipeline, warp - kConsumerWarps - 1).supply(arguments, work, [&] {
        pdl_wait();
        prologue.wait();
        shared.vectors.fill(arguments, tile, thread, kVectorThreads);
        shared.vectors_ready.arrive();
      });
      if constexpr (E::kPrefetches) {
        shared.vectors_ready.wait(0);
        shared.vectors.prefetch(arguments, tile, thread, kVectorThreads);
      }
      if (thread == 0) prologue.leave();
    }
  } else {
    grow_registers<C::kConsumerRegisters>();
    pdl_wait();
    prologue.run();
    Accumulators<C> acc;
    multiply(acc, pipeline, scales, arguments, warp / 4, work);

    const SplitKReduction<C, greatest(E::kReach / 64, 1)> reduction(shared.reduction,
                                                                    pipeline_memory + schedule.reduction_offset, place,
                                                                    least(C::kMmaN, arguments.rows - tile.row));
    reduction.share(acc, schedule, warp);

    shared.vectors_ready.wait(0);
    EpilogueRunner<E> epilogue(arguments);
    ROLLED
    for (int i = warp; i < reduction.patches(); i += kConsumerWarps)
      epilogue.run(tile, shared.vectors, reduction.patch(i));
    epilogue.finish(32 * kConsumerWarps);
  }
}

}  // namespace fusemm::device
