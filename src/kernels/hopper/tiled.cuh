// The kernel for many tokens. Blocks stay on their SMs and take one tile after another. In each, one thread loads
// operands, three warps work out the epilogue's row and column values, and the consumer warpgroups do the rest.
#pragma once

#include "kernels/hopper/mainloop.cuh"
#include "kernels/hopper/staging.cuh"

namespace fusemm::device {

/// A thread's accumulators within one slice, as a patch for the epilogue.
template <class C>
struct SlicePatch {
  // Transposed, the left rows g and g + 8 are adjacent columns: the weights were packed so.
  static_assert(C::kTransposed == C::Left::kInRegisters);
  static constexpr int kWidth = 2;
  static constexpr int kRows = C::kTransposed ? C::kSlice / 4 : 2;
  static constexpr int kSpans = C::kTransposed ? 1 : C::kSlice / 8;
  static constexpr int kRowLanes = C::kTransposed ? 0b11100 : 0b00011;
  static constexpr int kColumnLanes = 0b11111 ^ kRowLanes;

  const Sums<C>& sums;
  int block, first_right;
  int top, side;  ///< The slice's first row and column in the tile.

  DEVICE int row(int i) const {
    const uint32 thread = threadIdx.x % kWarpgroup;
    return top + (C::kTransposed ? i / 2 * 8 + thread % 4 * 2 + i % 2 : thread / 32 * 16 + thread % 32 / 4 + i * 8);
  }

  DEVICE int column(int j) const {
    const uint32 thread = threadIdx.x % kWarpgroup;
    return side + (C::kTransposed ? thread / 4 * 2 : j * 8 + thread % 4 * 2);
  }

  DEVICE auto sum(int i, int j, int w) const {
    return sums.at(block, first_right / 2 + (C::kTransposed ? i / 2 * 4 + w * 2 + i % 2 : j * 4 + i * 2 + w));
  }
};

template <class C, class E>
DEVICE void tiled(const OperandMaps<C>& operands, const ResultMaps<C>& results, const Schedule& schedule,
                  const typename E::Arguments& arguments) {
  constexpr int kConsumerThreads = C::kConsumers * kWarpgroup;
  constexpr int kVectorThreads = kWarpgroup - 32;
  struct Shared {
    RingBarriers ring;
    Barrier vectors_ready, vectors_used;
    TileVectors<E, C::kTransposed ? C::kRight : C::kLeft, C::kTransposed ? C::kLeft : C::kRight> vectors;
  };
  static_assert(sizeof(Shared) <= C::kHeaderBytes && Ring<C>::kStageBytes == C::kStageBytes);

  char* const memory = shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  char* const staging_memory = memory + C::kHeaderBytes;
  const Placement<C> place(schedule);
  Ring<C> ring(shared.ring, staging_memory + C::kConsumers * Staging<C>::kBytes, place);
  const int warp = warp_index();
  const auto tile_of = [](const Work& work) {
    return C::kTransposed ? Tile{work.batch, work.right, work.left} : Tile{work.batch, work.left, work.right};
  };

  allow_next_kernel();
  if (warp == 0) shared.ring.init(schedule.stages, place.team() * C::kConsumers * 4);
  if (threadIdx.x == 32) {
    shared.vectors_ready.init(kVectorThreads);
    shared.vectors_used.init(kConsumerThreads);
    C::Left::prepare(operands.left);
    C::Right::prepare(operands.right);
  }
  publish_barriers(place.team() * place.split());

  uint32 parity = 0;
  if (warp >= C::kConsumers * 4) {
    shrink_registers<C::kProducerRegisters>();
    if (warp == C::kConsumers * 4) {
      if (is_elected()) load_operands(operands, place, ring);
    } else {
      wait_for_previous_kernel();
      for (uint32 job = cluster_index(); job < place.schedule.jobs; job += cluster_count(), parity ^= 1) {
        shared.vectors_used.wait(parity ^ 1);
        shared.vectors.fill(arguments, tile_of(place.work(job)), threadIdx.x - kConsumerThreads - 32, kVectorThreads);
        shared.vectors_ready.arrive();
      }
    }
  } else {
    grow_registers<C::kConsumerRegisters>();
    const int warpgroup = warp / 4;
    Staging<C> staging(staging_memory, results, warpgroup);
    EpilogueRunner<E> epilogue(arguments);
    wait_for_previous_kernel();
    for (uint32 job = cluster_index(); job < place.schedule.jobs; job += cluster_count(), parity ^= 1) {
      const Tile tile = tile_of(place.work(job));
      Sums<C> sums;
      multiply(sums, ring, warpgroup, schedule.steps);

      shared.vectors_ready.wait(parity);
      constexpr int kSlicesPerBlock = C::kRight / C::kSlice;
      UNROLL
      for (int slice = 0; slice < C::kBlocks * kSlicesPerBlock; ++slice) {
        const int block = slice / kSlicesPerBlock;
        const int left = (warpgroup * C::kBlocks + block) * kBlockRows;
        const int right = slice % kSlicesPerBlock * C::kSlice;
        const Tile corner = tile_of({tile.batch, left, right});
        staging.begin(slice);
        epilogue.run(tile, shared.vectors, SlicePatch<C>{sums, block, right, corner.row, corner.column},
                     [&](auto store, int row, int column, auto run) {
                       staging.put(store, row - corner.row, column - corner.column, run);
                     });
        staging.end({tile.batch, tile.row + corner.row, tile.column + corner.column});
      }
      shared.vectors_used.arrive();
    }
    epilogue.finish(kConsumerThreads);
    staging.drain();
  }
}

}  // namespace fusemm::device
