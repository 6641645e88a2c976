// The kernel for many tokens. Blocks stay on their SMs and take one tile after another. In each, one thread loads
// operands, three warps bring in block scales and the epilogue's vectors, and the consumer warpgroups do the rest.
#pragma once

#include "kernels/gemm/common/grouped_scheduler.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/gemm/sm90/producer.cuh"
#include "kernels/gemm/sm90/staging.cuh"
#include "kernels/gemm/sm90/supplier.cuh"

namespace fusemm::device {

/// A thread's accumulators within one subtile, as a patch for the epilogue.
template <class C>
struct SubtilePatch {
  // Transposed, rows g and g + 8 of A are columns: adjacent ones where the weights were packed so.
  static constexpr int kWidth = C::kTransposed && !C::A::kInRegisters ? 1 : 2;
  static constexpr int kRows = C::kTransposed ? C::kSubtile / 4 : 2;
  static constexpr int kSpans = C::kTransposed ? 2 / kWidth : C::kSubtile / 8;
  static constexpr int kRowLanes = C::kTransposed ? 0b11100 : 0b00011;
  static constexpr int kColumnLanes = 0b11111 ^ kRowLanes;

  const Accumulators<C>& acc;
  int repeat, first_b_row;
  int top, side;  ///< The subtile's first row and column in the tile.

  DEVICE int row(int i) const {
    const uint32 thread = threadIdx.x % kWarpgroup;
    return top + (C::kTransposed ? i / 2 * 8 + thread % 4 * 2 + i % 2 : thread / 32 * 16 + thread % 32 / 4 + i * 8);
  }

  DEVICE int column(int j) const {
    const uint32 thread = threadIdx.x % kWarpgroup;
    return side + j * 8 + (C::kTransposed ? thread / 32 * 16 + thread % 32 / 4 * kWidth : thread % 4 * 2);
  }

  DEVICE auto accumulator(int i, int j, int w) const { return acc.at(repeat, index(i, j, w)); }

  DEVICE auto paired_accumulator(int i, int j, int w) const {
    return C::kTransposed ? acc.at(1, index(i, j, w)) : acc.at(repeat, C::kMmaN / 4 + index(i, j, w));
  }

 private:
  DEVICE int index(int i, int j, int w) const {
    return first_b_row / 2 + (C::kTransposed ? i / 2 * 4 + (j + w) * 2 + i % 2 : j * 4 + i * 2 + w);
  }
};

/// Runs the epilogue over one warpgroup's accumulators, and sends the results off subtile by subtile.
template <class C, class E>
DEVICE void write_results(const Accumulators<C>& acc, int warpgroup, Tile tile, const auto& vectors,
                          EpilogueRunner<E>& epilogue, Staging<C>& staging, const typename E::Arguments& arguments) {
  constexpr int kSubtilesPerRepeat = ceil_div(C::B::kPartRows, C::kSubtile);
  constexpr int kRepeats = C::kRepeatsM / C::A::kParts;
  UNROLL
  for (int subtile = 0; subtile < kRepeats * kSubtilesPerRepeat; ++subtile) {
    // Tokens change slowest, so that the subtiles without any come last.
    const int repeat = C::kTransposed ? subtile % kRepeats : subtile / kSubtilesPerRepeat;
    const int next_b_row = (C::kTransposed ? subtile / kRepeats : subtile % kSubtilesPerRepeat) * C::kSubtile;
    const int a_row = warpgroup * kWgmmaM + repeat * Accumulators<C>::kRepeatPitch;
    // A last subtile that would hang over the tile repeats some of the one before instead.
    const int b_row = least(next_b_row, C::B::kPartRows - C::kSubtile);
    const int top = C::kTransposed ? b_row : a_row, side = C::kTransposed ? a_row : b_row;
    constexpr bool kMayEndEarly = C::kElastic || (C::kExperts > 0 && C::A::kInRegisters);
    if (kMayEndEarly && subtile > 0 && tile.row + next_b_row >= tile.row_end) break;
    staging.begin(subtile);
    const SubtilePatch<C> patch{acc, repeat, b_row, top, side};
    epilogue.run(tile, vectors, patch,
                 [&](auto store, int i, int j, auto run) { staging.put(store, patch, i, j, run); });
    staging.end({tile.batch, tile.row + top, tile.column + side, tile.row_end}, arguments);
  }
}

/// Sends the accumulators of a part of K to the tile's owner, or adds those of its helpers. Returns whether they are
/// now the whole sums.
template <class C>
DEVICE bool gather_sums(Accumulators<C>& acc, Pipeline<C>& pipeline, const Schedule& schedule, Partials partials) {
  const PartialSums<C> sums(schedule, partials);
  if (partials.is_sent) sums.send(acc);
  sums.add_to(acc, pipeline);
  return !partials.is_sent;
}

template <class C, class E>
DEVICE void tiled(const OperandMaps<C>& operands, const Schedule& schedule, const typename E::Arguments& arguments,
                  const ResultMaps<C>& results) {
  constexpr int kConsumerThreads = C::kConsumers * kWarpgroup;
  constexpr int kRowsA = C::A::kPartRows, kRowsB = C::B::kPartRows;
  struct Shared {
    PipelineBarriers pipeline;
    Barrier vectors_ready, vectors_used;
    Tile tile;  ///< That of the vectors.
    Partials partials;
    bool is_last;  ///< With stream-K, the consumers have no registers to keep the count of their work.
    typename C::Scheduler::Table scheduler;
    typename C::Scales::Buffers scales;
    TileVectors<E, C::kTransposed ? kRowsB : kRowsA, C::kTransposed ? kRowsA : kRowsB> vectors;
  };
  static_assert(sizeof(Shared) <= C::kHeaderBytes && Pipeline<C>::kStageBytes == C::kStageBytes);

  char* const memory = shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  char* const staging_memory = memory + C::kHeaderBytes;
  const ClusterPosition place(schedule.grid, cluster_rank());
  const typename C::Scheduler scheduler{place, shared.scheduler};
  Pipeline<C> pipeline(shared.pipeline, staging_memory + C::kConsumers * Staging<C>::bytes_of(schedule), schedule,
                       place);
  typename C::Scales scales(shared.scales);
  const int warp = warp_index();

  pdl_trigger();
  if (warp == 3 && is_elected()) shared.pipeline.template init<C>(place.multicast_blocks() * C::kConsumers * 4);
  if (warp == 1 && is_elected()) {
    C::A::prepare(operands.a);
    C::B::prepare(operands.b);
    shared.vectors_ready.init(C::kVectorThreads);
    shared.vectors_used.init(kConsumerThreads);
    shared.scales.init();
  }
  // The warps that load find their first tile meanwhile. The consumers wait for all of them, even those with scales.
  const bool loads = warp == 0 || warp >= C::kConsumers * 4;
  const Work first = C::kExperts == 0 && loads ? scheduler.work(cluster_index()) : Work{};
  Producer<C> producer(operands, schedule, scheduler, first);
  publish_barriers(place.multicast_blocks() * place.split());
  C::Scheduler::build(shared.scheduler, schedule.grid, arguments);

  uint32 parity = 0;
  if (warp >= C::kConsumers * 4) {
    shrink_registers<C::kProducerRegisters>();
    if (warp < C::kConsumers * 4 + C::kProducerWarps) {
      producer.run(pipeline, arguments, warp - C::kConsumers * 4, NoPrologue());
    } else {
      const int thread = threadIdx.x - kConsumerThreads - 32 * C::kProducerWarps;
      Supplier<C> supplier(pipeline, warp - C::kConsumers * 4 - C::kProducerWarps);
      Work work = first;
      for (uint32 index = scheduler.first(); index < scheduler.count(); index += scheduler.stride(), parity ^= 1) {
        if (C::kExperts > 0 || index != scheduler.first()) work = scheduler.work(index);
        scales.supply(arguments, schedule.grid, work, thread, NoPrologue());
        supplier.supply(arguments, work, [&] {
          pdl_wait();
          shared.vectors_used.wait(parity ^ 1);
          if (thread == 0) shared.tile = work.tile.of_result<C>();
          if constexpr (C::kStreamK) {
            if (thread == 0 && index != scheduler.first()) PartialSums<C>(schedule, shared.partials).announce();
            if (thread == 0) shared.partials = scheduler.partials(index);
            if (thread == 0) shared.is_last = index + scheduler.stride() >= scheduler.count();
          }
          shared.vectors.fill(arguments, work.tile.of_result<C>(), thread, C::kVectorThreads);
          shared.vectors_ready.arrive();
        });
      }
      if (C::kStreamK && thread == 0 && shared.partials.is_sent) {
        shared.vectors_used.wait(parity ^ 1);
        PartialSums<C>(schedule, shared.partials).announce();
      }
    }
  } else {
    // Not the producer's thread: in a block that starts late, the first tokens would queue behind all these weights.
    if (warp == 0 && is_elected()) producer.fill_early(pipeline);
    __syncwarp();
    grow_registers<C::kConsumerRegisters>();
    const int warpgroup = warp / 4;
    Staging<C> staging(staging_memory, schedule, results, warpgroup);
    EpilogueRunner<E> epilogue(arguments);
    pdl_wait();
    for (uint32 index = scheduler.first(); C::kStreamK || index < scheduler.count();
         index += scheduler.stride(), parity ^= 1) {
      Accumulators<C> acc;
      multiply(acc, pipeline, scales, arguments, warpgroup, scheduler.steps(index), schedule.grid.tile_tokens);
      shared.vectors_ready.wait(parity);
      if (!C::kStreamK || gather_sums(acc, pipeline, schedule, shared.partials))
        write_results(acc, warpgroup, shared.tile, shared.vectors, epilogue, staging, arguments);
      const bool is_last = C::kStreamK && shared.is_last;
      shared.vectors_used.arrive();
      if (is_last) break;
    }
    epilogue.finish(kConsumerThreads, kFinishBarrier);
    staging.drain();
  }
}

}  // namespace fusemm::device
