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

/// Calls `visit(work, turn)` for each tile of this block. A dense matmul has only the `first`.
template <class C>
DEVICE void for_each_work(const typename C::Scheduler& scheduler, const Work& first, auto visit) {
  if constexpr (C::kExperts == 0) {
    visit(first, 0U);
  } else {
    ROLLED
    for (uint32 turn = 0; turn < scheduler.count(); ++turn) visit(scheduler.work(turn), turn);
  }
}

template <class C, class E, class Prologue, class Combine>
DEVICE void streamed(const OperandMaps<C>& operands, const Schedule& schedule, const typename E::Arguments& arguments,
                     const Prologue& prologue, Combine combine) {
  constexpr int kConsumerWarps = C::kConsumers * 4;
  struct Shared {
    PipelineBarriers pipeline;
    SplitKBarriers reduction;
    Barrier vectors_ready, vectors_used;
    typename C::Scheduler::Table scheduler;
    typename C::Scales::Buffers scales;
    TileVectors<E, C::kMmaN, C::A::kPartRows> vectors;
  };
  static_assert(sizeof(Shared) + (Prologue::kExists ? kPrologueBytes : 0) <= C::kHeaderBytes);
  static_assert(Pipeline<C>::kStageBytes == C::kStageBytes);

  char* const memory = shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  char* const pipeline_memory = memory + C::kHeaderBytes;
  const ClusterPosition place(schedule.grid);
  const typename C::Scheduler scheduler{place, shared.scheduler};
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
    if (C::kExperts > 0) shared.vectors_used.init(32 * kConsumerWarps);
    shared.scales.init();
    prologue.init();
  }
  const Work first = C::kExperts == 0 ? scheduler.work(cluster_index()) : Work{};
  Producer<C> producer(operands, schedule, scheduler, first);
  publish_barriers(place.multicast_blocks() * place.split());
  if constexpr (C::kExperts > 0) {
    if (warp == 2) C::Scheduler::build(shared.scheduler, schedule.grid, arguments);
    __syncthreads();
  }

  if (warp >= kConsumerWarps) {
    shrink_registers<C::kProducerRegisters>();
    if (warp == kConsumerWarps) {
      if (is_elected()) producer.fill_early(pipeline);
      __syncwarp();
      producer.run(pipeline, arguments, prologue);
    } else {
      const int thread = threadIdx.x - 32 * (kConsumerWarps + 1);
      Supplier<C> supplier(pipeline, warp - kConsumerWarps - 1);
      for_each_work<C>(scheduler, first, [&](const Work& work, uint32 turn) {
        const Tile tile = work.tile.of_result<C>();
        scales.supply(arguments, schedule.grid, work, thread, prologue);
        supplier.supply(arguments, work, [&] {
          pdl_wait();
          prologue.wait();
          if (turn > 0) shared.vectors_used.wait((turn - 1) % 2);
          shared.vectors.fill(arguments, tile, thread, kVectorThreads);
          shared.vectors_ready.arrive();
        });
        if constexpr (E::kPrefetches && C::kExperts == 0) {
          shared.vectors_ready.wait(0);
          shared.vectors.prefetch(arguments, tile, thread, kVectorThreads);
        }
      });
      if (thread == 0) prologue.leave();
    }
  } else {
    grow_registers<C::kConsumerRegisters>();
    pdl_wait();
    prologue.run();
    EpilogueRunner<E> epilogue(arguments);
    for_each_work<C>(scheduler, first, [&](const Work& work, uint32 turn) {
      const Tile tile = work.tile.of_result<C>();
      Accumulators<C> acc;
      multiply(acc, pipeline, scales, arguments, warp / 4, work);

      const SplitKReduction<C, greatest(E::kReach / 64, 1)> reduction(shared.reduction,
                                                                      pipeline_memory + schedule.reduction_offset,
                                                                      place, least(C::kMmaN, tile.row_end - tile.row));
      reduction.share(acc, schedule, warp, turn);

      shared.vectors_ready.wait(turn % 2);
      ROLLED
      for (int i = warp; i < reduction.patches(); i += kConsumerWarps)
        epilogue.run(tile, shared.vectors, reduction.patch(i));
      if (C::kExperts > 0) shared.vectors_used.arrive();
      if constexpr (!kSame<Combine, NoCombine>) {
        constexpr int kColumns = C::A::kPartRows;
        combine.template add_tile<kColumns>(tile.column / kColumns, scheduler.ends_run(turn),
                                            scheduler.tiles_per_strip() * place.split());
      }
    });
    epilogue.finish(32 * kConsumerWarps);
  }
}

}  // namespace fusemm::device
