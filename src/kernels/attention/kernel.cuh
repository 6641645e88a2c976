// Decode attention, on sm_80 and later. The query heads that share a KV head form one tile of rows, so the cache is
// read once. The time is that of reading it, which mma.sync keeps up with; unlike wgmma it lets each warp go its own
// way.
//
// The generated struct C (backends/native/attention/launch.cpp) provides:
//   Query, Cache, Result        the formats in memory
//   Half                        the one that is multiplied
//   ScoreFactors, ValueFactors  the scales' formats, as Factors
//   Orientation                 KeysOnM or QueriesOnM, with 16 of the M tile for each of kWarps warps
//   kRows, kKeys, kStages       the rows of a tile, the keys of a step, and the steps in the pipeline
//   kWarpBytes                  for a warp's pipeline and then its records, if it shares no keys
//   kCluster, kInboxBytes       1 and 0, unless each sequence has a cluster of its own
//   kHeadSize, kCapped, kQueryInPairs, kResultInFours
#pragma once

#include "kernels/attention/merge.cuh"

namespace fusemm::device::attention {

/// The pipeline and then the warps' records take the same `memory`.
template <class C>
DEVICE void attend(const Problem& p, const Segment& segment, char* memory, Inbox<C>& inbox) {
  constexpr bool kShared = C::Orientation::kWarpsShareKeys;
  const auto sync_readers = [] { kShared ? __syncthreads() : __syncwarp(); };
  const int warp = warp_index();
  const int first_row = kShared ? 16 * warp : 0, key_offset = kShared ? 0 : 16 * warp;
  const bool has_rows = Row(p, segment, C::kRows, first_row).exists;

  float* const records = Merge<C>::records_of(memory, warp);
  // Loads return in order, so those of the pages, the queries and the scales go ahead of the cache's.
  CachePipeline<C> pipeline(p, segment, kShared ? memory : reinterpret_cast<char*>(records), warp);
  RunningSoftmax<C> softmax(p, segment, first_row);
  const Merge<C> merge(p, segment);
  ROLLED
  for (int step = 0; step < C::kStages; ++step) pipeline.fetch(step, step);
  softmax.start(p, segment, first_row);
  int stage = 0;
  ROLLED
  for (int step = 0, key = segment.first_key; key < segment.end; ++step, key += C::kKeys) {
    pipeline.wait();
    sync_readers();
    if (has_rows && key + key_offset < segment.end) softmax.add(pipeline, stage, key + key_offset);
    sync_readers();
    pipeline.fetch(step + C::kStages, stage);
    stage = stage + 1 == C::kStages ? 0 : stage + 1;
  }
  sync_readers();
  softmax.write(records);
  __syncthreads();
  merge.run(reinterpret_cast<const float*>(memory), inbox);
  __syncthreads();
}

/// The first read of each line of the arguments misses its cache. Here that costs nothing.
DEVICE void warm_up(const Problem& p) {
  int bits = 0;
  UNROLL
  for (int i = 0; i < sizeof(Problem) / 4; i += 16) bits |= reinterpret_cast<const int*>(&p)[i];
  if ((bits | p.blocks.value) == 0) __trap();  // Never, but it keeps the reads.
}

template <class C>
DEVICE void run(const Problem& p) {
  char* const memory = shared_memory();
  static_assert(C::kCluster == 1 || sizeof(Inbox<C>) <= C::kInboxBytes);
  auto& inbox = *reinterpret_cast<Inbox<C>*>(memory);
  if constexpr (C::kCluster > 1) inbox.open();
  warm_up(p);
  Segments<C> segments(p);
  // The cache is the caller's, so nothing can be read early. Letting the next kernel in only now has it find one free
  // place on each SM.
  pdl_wait();
  pdl_trigger();
  ROLLED
  for (segments.start(); !segments.is_done();) {
    attend<C>(p, segments.next(), memory + C::kInboxBytes, inbox);
    if constexpr (C::kCluster > 1) break;  // It has one segment, and saying so spares registers.
  }
}

}  // namespace fusemm::device::attention
