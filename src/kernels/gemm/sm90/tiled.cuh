// The kernel for many tokens. Blocks stay on their SMs and take one tile after another. In each, one thread loads
// operands, three warps bring in block scales and the epilogue's vectors, and the consumer warpgroups do the rest.
#pragma once

#include "kernels/gemm/sm90/groups.cuh"
#include "kernels/gemm/sm90/loader.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/gemm/sm90/staging.cuh"

namespace fusemm::device {

/// A thread's accumulators within one slice, as a patch for the epilogue.
template <class C>
struct SlicePatch {
  // Transposed, the left rows g and g + 8 are columns: adjacent ones where the weights were packed so.
  static constexpr int kWidth = C::kTransposed && !C::Left::kInRegisters ? 1 : 2;
  static constexpr int kRows = C::kTransposed ? C::kSlice / 4 : 2;
  static constexpr int kSpans = C::kTransposed ? 2 / kWidth : C::kSlice / 8;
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
    return side + j * 8 + (C::kTransposed ? thread / 32 * 16 + thread % 32 / 4 * kWidth : thread % 4 * 2);
  }

  DEVICE auto sum(int i, int j, int w) const { return sums.at(block, index(i, j, w)); }

  DEVICE auto second_sum(int i, int j, int w) const {
    return C::kTransposed ? sums.at(1, index(i, j, w)) : sums.at(block, C::kRight / 4 + index(i, j, w));
  }

 private:
  DEVICE int index(int i, int j, int w) const {
    return first_right / 2 + (C::kTransposed ? i / 2 * 4 + (j + w) * 2 + i % 2 : j * 4 + i * 2 + w);
  }
};

/// Runs the epilogue over one warpgroup's sums, and sends the results off slice by slice.
template <class C, class E>
DEVICE void write_results(const Sums<C>& sums, int warpgroup, Tile tile, const auto& vectors,
                          EpilogueRunner<E>& epilogue, Staging<C>& staging, const typename E::Arguments& arguments) {
  constexpr int kSlicesPerBlock = ceil_div(C::Right::kPartRows, C::kSlice);
  UNROLL
  for (int slice = 0; slice < C::kBlocks / C::Left::kParts * kSlicesPerBlock; ++slice) {
    const int block = slice / kSlicesPerBlock;
    const int left = warpgroup * kBlockRows + block * Sums<C>::kBlockPitch;
    // A last slice that would hang over the tile repeats some of the one before instead.
    const int right = least(slice % kSlicesPerBlock * C::kSlice, C::Right::kPartRows - C::kSlice);
    const int top = C::kTransposed ? right : left, side = C::kTransposed ? left : right;
    staging.begin(slice);
    epilogue.run(tile, vectors, SlicePatch<C>{sums, block, right, top, side},
                 [&](auto store, int row, int column, auto run) { staging.put(store, row - top, column - side, run); });
    staging.end({tile.batch, tile.row + top, tile.column + side, tile.row_end}, arguments);
  }
}

template <class C, class E>
DEVICE void tiled(const OperandMaps<C>& operands, const ResultMaps<C>& results, const Schedule& schedule,
                  const typename E::Arguments& arguments) {
  constexpr int kConsumerThreads = C::kConsumers * kWarpgroup;
  constexpr int kLeftRows = C::Left::kPartRows, kRightRows = C::Right::kPartRows;
  struct Shared {
    RingBarriers ring;
    Barrier vectors_ready, vectors_used;
    Tile tile;  ///< That of the vectors.
    typename C::Jobs::Table jobs;
    typename C::Scales::Pages scales;
    TileVectors<E, C::kTransposed ? kRightRows : kLeftRows, C::kTransposed ? kLeftRows : kRightRows> vectors;
  };
  static_assert(sizeof(Shared) <= C::kHeaderBytes && Ring<C>::kStageBytes == C::kStageBytes);

  char* const memory = shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  char* const staging_memory = memory + C::kHeaderBytes;
  const Placement place(schedule);
  const typename C::Jobs jobs{place, shared.jobs};
  Ring<C> ring(shared.ring, staging_memory + C::kConsumers * Staging<C>::kBytes, place);
  typename C::Scales scales(shared.scales);
  const int warp = warp_index();

  allow_next_kernel();
  if (warp == 3 && is_elected()) shared.ring.template init<C>(place.team() * C::kConsumers * 4);
  if (warp == 1 && is_elected()) {
    C::Left::prepare(operands.left);
    C::Right::prepare(operands.right);
    shared.vectors_ready.init(kVectorThreads);
    shared.vectors_used.init(kConsumerThreads);
    shared.scales.init();
  }
  // The two warps that load find their first tile meanwhile.
  const bool loads = warp == 0 || warp == C::kConsumers * 4;
  Loader<C> loader(operands, jobs, C::kGroups == 0 && loads ? jobs.work(cluster_index()) : Work{});
  if (warp == 2) C::Jobs::build(shared.jobs, schedule, arguments);
  publish_barriers(place.team() * place.split());

  uint32 parity = 0;
  if (warp >= C::kConsumers * 4) {
    shrink_registers<C::kProducerRegisters>();
    if (warp == C::kConsumers * 4) {
      if (is_elected()) loader.run(ring);
    } else {
      const int thread = threadIdx.x - kConsumerThreads - 32;
      for (uint32 job = jobs.first(); job < jobs.count(); job += jobs.stride(), parity ^= 1) {
        const Work work = jobs.work(job);
        scales.supply(arguments, schedule, work, thread);
        wait_for_previous_kernel();
        shared.vectors_used.wait(parity ^ 1);
        if (thread == 0) shared.tile = work.tile<C>();
        shared.vectors.fill(arguments, work.tile<C>(), thread, kVectorThreads);
        shared.vectors_ready.arrive();
      }
    }
  } else {
    // Not the loader's thread: in a block that starts late, the first tokens would queue behind all these weights.
    if (warp == 0 && is_elected()) loader.fill_early(ring);
    __syncwarp();
    grow_registers<C::kConsumerRegisters>();
    const int warpgroup = warp / 4;
    Staging<C> staging(staging_memory, results, warpgroup);
    EpilogueRunner<E> epilogue(arguments);
    wait_for_previous_kernel();
    for (uint32 job = jobs.first(); job < jobs.count(); job += jobs.stride(), parity ^= 1) {
      Sums<C> sums;
      multiply(sums, ring, scales, warpgroup, jobs.steps(job));
      shared.vectors_ready.wait(parity);
      write_results(sums, warpgroup, shared.tile, shared.vectors, epilogue, staging, arguments);
      shared.vectors_used.arrive();
    }
    epilogue.finish(kConsumerThreads);
    staging.drain();
  }
}

}  // namespace fusemm::device
