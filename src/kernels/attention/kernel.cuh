// Decode attention. The query heads that share a KV head form tiles of rows, so the cache is read once. The split, the
// masks, the softmax, the merge and the epilogue are the same for every main loop.
//
// The generated struct C (backends/native/attention/source.cpp) provides:
//   Mainloop                      see below
//   Epilogue                      as kernels/common/epilogue.cuh describes it
//   Query, Cache, ScoreFactors    the formats in memory
//   Half                          the one that is multiplied
//   Orientation                   KeysOnM, QueriesOnM or QueriesOnLanes
//   kKeySize, kValueSize          the heads' sizes. With kLatent, a value is the first part of its key
//   kRows, kKeys, kStages         the rows of a tile, the keys of a step, and the steps in the pipeline
//   kUnitKeys                     keys are dealt out in units of this many
//   kWarps, kResidents            the warps of a block, and the blocks that must fit an SM's registers
//   kLoopBytes, kWarpBytes        the main loop's shared memory, and a warp's part of it if they share no keys
//   kSharedBytes                  all that a block has
//   kCluster                      1, unless each sequence has a cluster of its own
//   kQueryRun                     how many of the query's elements one load can take
//   kCapped, kRing, kHasStarts, kPacked
//   kInPieces                     batch-invariant mode, in which sequences are cut as pieces.cuh says
//
// A Mainloop provides:
//   Maps, Shared                  what it needs of the launch, and of shared memory that outlasts a segment
//   Mainloop(p, maps, memory, shared)   called by all threads, before the PDL wait
//   allocate()                    if it has tensor memory, which its destructor then frees
//   attend(segment, after_start)  leaves the segment's records at the start of `memory`. It calls `after_start` once
//                                 its first loads are on their way
#pragma once

#include "kernels/attention/merge.cuh"
#include "kernels/attention/pieces.cuh"

namespace fusemm::device::attention {

/// Follows the main loop's memory.
template <class C>
struct Reserved {
  typename C::Mainloop::Shared loop;
  alignas(16) typename Output<C>::RowValues row_values;
  alignas(16) char inbox[C::kCluster > 1 ? sizeof(Inbox<C>) : 1];
};

/// The first read of each line of the arguments misses its cache. Here that costs nothing.
template <class Arguments>
DEVICE int warm_up(const Arguments& arguments) {
  int bits = 0;
  UNROLL
  for (int i = 0; i < sizeof(Arguments) / 4; i += 16) bits |= reinterpret_cast<const int*>(&arguments)[i];
  return bits;
}

template <class C>
DEVICE void run(const Problem& p, const typename C::Epilogue::Arguments& arguments,
                const typename C::Mainloop::Maps& maps) {
  static_assert(C::kLoopBytes + sizeof(Reserved<C>) <= C::kSharedBytes);
  char* const memory = shared_memory();
  auto& reserved = *reinterpret_cast<Reserved<C>*>(memory + C::kLoopBytes);
  auto& inbox = reinterpret_cast<Inbox<C>&>(reserved.inbox);
  typename C::Mainloop mainloop(p, maps, memory, reserved.loop);
  if constexpr (C::kCluster > 1) inbox.open();
  if ((warm_up(p) | warm_up(arguments) | p.blocks.value) == 0) __trap();  // Never, but it keeps the reads.
  auto split = split_for<C>(p);
  // The cache is the caller's, so nothing can be read early. Letting the next kernel in only now has it find one free
  // place on each SM.
  pdl_wait();
  // A kernel that waits must hold no tensor memory that the one ahead of it has yet to get.
  if constexpr (requires { mainloop.allocate(); }) mainloop.allocate();
  pdl_trigger();
  ROLLED
  for (split.start(); !split.is_done();) {
    const Segment segment = split.next();
    const Output<C> output(p, arguments, segment, reserved.row_values);
    mainloop.attend(segment, [&] { output.share_row_values(); });
    __syncthreads();
    Merge<C>(p, segment, output).run(reinterpret_cast<float*>(memory), inbox);
    if constexpr (C::kPacked) output.finish_spare_tokens();
    if constexpr (C::kCluster > 1) break;  // It has one segment, and saying so spares registers.
    __syncthreads();
  }
}

}  // namespace fusemm::device::attention
