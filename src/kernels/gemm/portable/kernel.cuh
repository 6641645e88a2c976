// The portable kernel: any matmul, on sm_80 and later. A block computes one tile, a step of the depth at a time.
//
// The generated struct C (backends/native/gemm/portable/source.cpp) provides:
//   A, B                                  the operands (loader.cuh)
//   Groups                                how the rows are dealt out to the batches (groups.cuh)
//   Stored, Warp                          the format in shared memory, and what multiplies it (warp.cuh)
//   Depth                                 an integer type that holds any position along the depth
//   kRows, kColumns, kDepth               the tile and its step
//   kRowWarps, kColumnWarps, kDepthWarps  how the warps divide a step
//   kParts, kSets                         registers hold one of a step's kParts parts, or else kSets whole steps
//   kSharedBytes                          what the launch provides
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/gemm/portable/groups.cuh"
#include "kernels/gemm/portable/loader.cuh"
#include "kernels/gemm/portable/warp.cuh"

namespace fusemm::device::portable {

/// Inner steps need no guards. The others are edges: the last if it is partial, and those where a realigned load could
/// leave its buffer.
struct Schedule {
  int64 depth;
  int batches, row_tiles, column_tiles;
  int first_inner_step, inner_steps, edge_steps;
};

/// Blocks go down a band of rows before they go across, so that those that run together share operands in L2.
/// The row and the column count tiles.
template <int Rows>
DEVICE Tile place_of_block(const Schedule& schedule) {
  constexpr uint32 kBand = 2048 / greatest(Rows, 64);
  const uint32 tiles = schedule.row_tiles * schedule.column_tiles;
  const uint32 index = blockIdx.x % tiles;
  const uint32 band = index / schedule.column_tiles / kBand * kBand;
  const uint32 height = least(kBand, schedule.row_tiles - band);
  const uint32 within = index - band * schedule.column_tiles;
  return {static_cast<int>(blockIdx.x / tiles), static_cast<int>(band + within % height),
          static_cast<int>(within / height)};
}

/// Adds the sums of the later groups of `Threads` threads to those of the first, always in the same order.
template <int Groups, int Threads, class Total, class V>
DEVICE void add_groups(Total& sums, int group, V* partial) {
  const auto slot = [&](int from, int n) -> V& {
    return partial[((from - 1) * Total::kCount + n) * Threads + threadIdx.x % Threads];
  };
  if (group > 0) {
    UNROLL
    for (int n = 0; n < Total::kCount; ++n) slot(group, n) = sums[n];
  }
  __syncthreads();
  if (group > 0) return;
  UNROLL
  for (int from = 1; from < Groups; ++from) {
    UNROLL
    for (int n = 0; n < Total::kCount; ++n) sums[n] = multiply_add(V{1}, slot(from, n), sums[n]);
  }
}

template <class C, class E, class Arguments>
DEVICE void multiply(const Arguments& p, const Schedule& schedule) {
  constexpr int kGroupWarps = C::kRowWarps * C::kColumnWarps;
  constexpr int kThreads = 32 * kGroupWarps * C::kDepthWarps;
  constexpr int kWarpRows = C::kRows / C::kRowWarps, kWarpColumns = C::kColumns / C::kColumnWarps;
  using Stored = typename C::Stored;
  using Depth = typename C::Depth;
  using StageA = Stage<Stored, C::kRows, C::kDepth, C::A::kTransposed>;
  using StageB = Stage<Stored, C::kColumns, C::kDepth, C::B::kTransposed>;
  using Warp = typename C::template Warp<StageA, StageB, kWarpRows, kWarpColumns>;
  constexpr int kSlices = C::kDepth / Warp::kDepth / C::kDepthWarps;
  static_assert(kSlices % C::kParts == 0 && (C::kParts == 1 || C::kSets == 1));

  struct Stages {
    StageA a;
    StageB b;
  };
  struct Shared {
    union {
      Stages stages[2];
      typename Stored::Value partial[greatest(1, (C::kDepthWarps - 1) * C::kRows * C::kColumns)];
    };
    TileVectors<E, C::kRows, C::kColumns> vectors;
  };
  static_assert(sizeof(Shared) <= C::kSharedBytes);
  extern __shared__ Words<16> shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  allow_next_kernel();
  const Tile place = place_of_block<C::kRows>(schedule);
  const Share share = C::Groups::template share_of<C::kRows>(p, schedule.batches, place.batch, place.row);
  if (share.is_empty()) return;
  const Tile tile{share.batch, share.row, place.column * C::kColumns, share.end};
  const int inner_steps = share.is_spare ? 0 : schedule.inner_steps;
  const int edge_steps = share.is_spare ? 0 : schedule.edge_steps;
  const int member = warp_index() % kGroupWarps;
  const int group = C::kDepthWarps == 1 ? 0 : warp_index() / kGroupWarps;
  Warp warp(member % C::kRowWarps * kWarpRows, member / C::kRowWarps * kWarpColumns, group * kSlices * Warp::kDepth);
  Loader<typename C::A, StageA, Arguments, Depth, kThreads, C::kParts, C::kSets> a(p, tile.batch, tile.row, p.rows);
  Loader<typename C::B, StageB, Arguments, Depth, kThreads, C::kParts, C::kSets> b(p, tile.batch, tile.column,
                                                                                   p.columns);
  // Past the last inner step it fetches that one again, which costs less than a branch in the loop.
  const auto fetch = [&](int set, int step, int part) {
    const Depth depth = Depth{schedule.first_inner_step + least(step, schedule.inner_steps - 1)} * C::kDepth;
    a.fetch(set, part, depth);
    b.fetch(set, part, depth);
  };
  // Frees a set of registers, and fills it with the first part that no other set holds.
  const auto advance = [&](int set, int step, int part) {
    a.deliver(set, part, shared.stages[step & 1].a);
    b.deliver(set, part, shared.stages[step & 1].b);
    __syncwarp();  // Keeps ptxas from starting the loads early, in registers that it does not have.
    fetch(set, step + (part + 1) / C::kParts * C::kSets, (part + 1) % C::kParts);
  };
  wait_for_previous_kernel();

  if (inner_steps > 0) {
    UNROLL
    for (int set = 0; set < C::kSets; ++set) fetch(set, set, 0);
    UNROLL
    for (int part = 0; part < C::kParts; ++part) advance(0, 0, part);
  }
  shared.vectors.fill(p, tile, threadIdx.x, kThreads);
  __syncthreads();

  // While one stage is multiplied the next step goes into the other, and a part's loads are always in flight.
  ROLLED
  for (int step = 0; step < inner_steps;) {
    UNROLL
    for (int turn = 1; turn <= C::kSets; ++turn) {
      UNROLL
      for (int i = 0; i < kSlices; ++i) {
        const auto slice = warp.read(shared.stages[step & 1].a, shared.stages[step & 1].b, i);
        if (i % (kSlices / C::kParts) == 0) advance(turn % C::kSets, step + 1, i / (kSlices / C::kParts));
        warp.add(slice);
      }
      __syncthreads();
      if (++step == schedule.inner_steps) break;
    }
  }

  ROLLED
  for (int edge = 0; edge < edge_steps; ++edge) {
    const Depth depth = Depth{edge < schedule.first_inner_step ? edge : edge + schedule.inner_steps} * C::kDepth;
    a.move_edge(depth, schedule.depth, shared.stages[0].a);
    b.move_edge(depth, schedule.depth, shared.stages[0].b);
    __syncthreads();
    ROLLED
    for (int i = 0; i < kSlices; ++i) warp.add(warp.read(shared.stages[0].a, shared.stages[0].b, i));
    __syncthreads();
  }

  if constexpr (C::kDepthWarps > 1) add_groups<C::kDepthWarps, 32 * kGroupWarps>(warp.sums, group, shared.partial);
  EpilogueRunner<E> epilogue(p);
  if (group == 0) epilogue.run(tile, shared.vectors, warp.sums);
  epilogue.finish(kThreads);
}

}  // namespace fusemm::device::portable
