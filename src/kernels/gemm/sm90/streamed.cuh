// The kernel for few tokens, where time is the weights' bytes over the memory's speed. Weights are wgmma's A operand
// and tokens its B, which can be as narrow as 8. Each block streams one strip of weights once; where strips are fewer
// than SMs, a cluster splits K. Two blocks fit on an SM, so the next kernel's weights arrive while this one ends.
// With experts, blocks stay on their SMs and take one tile after another.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/gemm/common/strip_scheduler.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/gemm/sm90/producer.cuh"
#include "kernels/gemm/sm90/split_k.cuh"
#include "kernels/gemm/sm90/supplier.cuh"

namespace fusemm::device {

/// Stands in for a CombineRunner (combine.cuh).
struct NoCombine {};

template <class C, class E, class Prologue, class Combine>
DEVICE void streamed(const OperandMaps<C>& operands, const Schedule& schedule, const typename E::Arguments& arguments,
                     const Prologue& prologue, Combine combine) {
  constexpr int kConsumerWarps = C::kConsumers * 4;
  struct Shared {
    PipelineBarriers pipeline;
    SplitKBarriers reduction;
    Barrier vectors_ready, vectors_used;
    Tile tile;  ///< That of the vectors.
    bool ends_run;
    typename C::Scheduler::Table scheduler;
    typename C::Scales::Buffers scales;
    TileVectors<E, C::kMmaN, C::A::kPartRows> vectors;
  };
  static_assert(sizeof(Shared) + (Prologue::kExists ? kPrologueBytes : 0) <= C::kHeaderBytes);
  static_assert(Pipeline<C>::kStageBytes == C::kStageBytes);

  char* const memory = shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  char* const pipeline_memory = memory + C::kHeaderBytes;
  const ClusterPosition place(schedule.grid, cluster_rank());
  const typename C::Scheduler scheduler{place, shared.scheduler};
  Pipeline<C> pipeline(shared.pipeline, pipeline_memory, schedule, place);
  typename C::Scales scales(shared.scales);
  const int warp = warp_index();

  if (schedule.pdl_trigger_steps == 0) pdl_trigger();
  if (warp == 3 && is_elected()) shared.pipeline.template init<C>(place.multicast_blocks() * kConsumerWarps);
  if (warp == 1 && is_elected()) {
    C::A::prepare(operands.a);
    C::B::prepare(operands.b);
    shared.reduction.init(place.split());
    shared.vectors_ready.init(C::kVectorThreads);
    if (C::kExperts > 0) shared.vectors_used.init(32 * kConsumerWarps);
    shared.scales.init();
    prologue.init();
  }
  const Work first = C::kExperts == 0 ? scheduler.work(cluster_index()) : Work{};
  Producer<C> producer(operands, schedule, scheduler, first);
  publish_barriers(place.multicast_blocks() * place.split());
  C::Scheduler::build(shared.scheduler, schedule.grid, arguments);
  const uint32 turns = C::kExperts == 0 ? 1 : scheduler.count();

  if (warp >= kConsumerWarps) {
    shrink_registers<C::kProducerRegisters>();
    if (warp < kConsumerWarps + C::kProducerWarps) {
      if (is_elected()) producer.fill_early(pipeline);
      __syncwarp();
      producer.run(pipeline, arguments, warp - kConsumerWarps, prologue);
    } else {
      const int thread = threadIdx.x - 32 * (kConsumerWarps + C::kProducerWarps);
      Supplier<C> supplier(pipeline, warp - kConsumerWarps - C::kProducerWarps);
      ROLLED
      for (uint32 turn = 0; turn < turns; ++turn) {
        const Work work = C::kExperts == 0 ? first : scheduler.work(turn);
        const Tile tile = work.tile.of_result<C>();
        scales.supply(arguments, schedule.grid, work, thread, prologue);
        supplier.supply(arguments, work, [&] {
          pdl_wait();
          prologue.wait();
          if (turn > 0) shared.vectors_used.wait((turn - 1) % 2);
          if constexpr (C::kExperts > 0) {
            if (thread == 0) shared.tile = tile;
            if (thread == 0 && C::kCombines) shared.ends_run = scheduler.ends_run(turn);
          }
          shared.vectors.fill(arguments, tile, thread, C::kVectorThreads);
          shared.vectors_ready.arrive();
        });
        if constexpr (E::kPrefetches && C::kExperts == 0) {
          shared.vectors_ready.wait(0);
          shared.vectors.prefetch(arguments, tile, thread, C::kVectorThreads);
        }
      }
      if (thread == 0) prologue.leave();
    }
  } else {
    grow_registers<C::kConsumerRegisters>();
    pdl_wait();
    prologue.run();
    EpilogueRunner<E> epilogue(arguments);
    ROLLED
    for (uint32 turn = 0; turn < turns; ++turn) {
      // An expert's tile is short, and takes long to look up. So consumers leave that to the warps that fill vectors.
      const int steps = C::kExperts == 0 ? first.k_steps() : scheduler.steps(turn);
      Accumulators<C> acc;
      multiply(acc, pipeline, scales, arguments, warp / 4, steps, C::kMmaN);
      if (C::kExperts > 0) shared.vectors_ready.wait(turn % 2);
      const Tile tile = C::kExperts > 0 ? shared.tile : first.tile.of_result<C>();
      const bool ends_run = C::kCombines && shared.ends_run;

      const SplitKReduction<C, greatest(E::kReach / 64, 1)> reduction(shared.reduction,
                                                                      pipeline_memory + schedule.reduction_offset,
                                                                      place, least(C::kMmaN, tile.row_end - tile.row));
      reduction.share(acc, schedule, warp, turn);

      if (C::kExperts == 0) shared.vectors_ready.wait(0);
      ROLLED
      for (int i = warp; i < reduction.patches(); i += kConsumerWarps)
        epilogue.run(tile, shared.vectors, reduction.patch(i));
      if (C::kExperts > 0) shared.vectors_used.arrive();
      if constexpr (C::kCombines) {
        combine.template add_tile<C::A::kPartRows>(tile.column / C::A::kPartRows, ends_run,
                                                   scheduler.tiles_per_strip() * place.split());
      }
    }
    epilogue.finish(32 * kConsumerWarps, kFinishBarrier);
  }
}

}  // namespace fusemm::device
