// Hands out a segment's keys and values, a step at a time, as 16-bit tiles in shared memory.
//
// TMA brings whole boxes, with whatever their unused slots hold. Such keys get a weight of 0, but that times NaN is
// NaN, so their values are zeroed here. FP8 is widened here too, as no instruction multiplies it by 16-bit queries.
#pragma once

#include "kernels/attention/mask.cuh"
#include "kernels/attention/tma/loader.cuh"
#include "kernels/common/mma_sync.cuh"

namespace fusemm::device::attention {

template <class C>
class CacheRing {
  static constexpr bool kWidens = C::Cache::kBits == 8;
  static constexpr int kThreads = 32 * C::kWarps;
  using Stored = CacheTiles<C, C::Cache::kBits>;

 public:
  using Tiles = CacheTiles<C, 16>;

  struct Barriers {
    Barrier full[C::kStages], empty[C::kStages];
  };

  /// Called by all threads. `memory` has the stages, and then a widened tile if there is one.
  DEVICE CacheRing(char* memory, Barriers& barriers) : memory_(memory), barriers_(barriers) {
    if (threadIdx.x == 0) {
      UNROLL
      for (int stage = 0; stage < C::kStages; ++stage) {
        barriers.full[stage].init(1);
        if (!kWidens) barriers.empty[stage].init(C::kWarps);
      }
    }
    publish_barriers(1);
  }

  /// Starts a segment, with the steps from `begin` up to `end`. Call it until it has had kStages.
  DEVICE void fill(CacheLoader<C>& loader, int begin, int end) const {
    if (!is_loader()) return;
    ROLLED
    for (int step = begin; step < end; ++step) {
      const int stage = (stage_ + step) % C::kStages;
      loader.fetch_next(tile_of(stage), barriers_.full[stage]);
    }
  }

  /// Called by all threads: returns the tiles of the step that starts at `first_key`.
  DEVICE char* acquire(CacheLoader<C>& loader, const Mask<C>& mask, int first_key) const {
    barriers_.full[stage_].wait(phase_);
    char* const tiles = tile_of(kWidens ? C::kStages : stage_);
    const bool has_unseen = !mask.has_all(first_key, C::kKeys);
    if constexpr (kWidens) {
      __syncthreads();
      widen<typename Stored::Keys, typename Tiles::Keys>(tile_of(stage_), tiles);
      if constexpr (!C::kLatent) {
        widen<typename Stored::Values, typename Tiles::Values>(tile_of(stage_) + Stored::kValueOffset,
                                                               tiles + Tiles::kValueOffset);
      }
      if (has_unseen) __syncthreads();
    }
    if (has_unseen) zero_unseen(tiles + Tiles::kValueOffset, mask, first_key);
    if (kWidens || has_unseen) {
      tma_store_fence();
      __syncthreads();
    }
    if (kWidens && is_loader()) loader.fetch_next(tile_of(stage_), barriers_.full[stage_]);
    return tiles;
  }

  /// Called by all threads, once the tensor cores have read those tiles.
  DEVICE void release(CacheLoader<C>& loader) {
    if constexpr (!kWidens) {
      if (is_elected()) barriers_.empty[stage_].arrive();
      if (is_loader()) {
        barriers_.empty[stage_].wait(phase_);
        loader.fetch_next(tile_of(stage_), barriers_.full[stage_]);
      }
    }
    stage_ = stage_ + 1 == C::kStages ? 0 : stage_ + 1;
    phase_ ^= stage_ == 0;
  }

 private:
  /// The last warp has the least to do, or its warpgroup comes second anyway.
  static DEVICE bool is_loader() { return warp_index() == C::kWarps - 1; }
  DEVICE char* tile_of(int stage) const { return memory_ + stage * Stored::kBytes; }

  /// Adjacent threads have adjacent keys, whose chunks lie in different banks.
  template <class From, class To>
  static DEVICE void widen(char* from, char* to) {
    constexpr int kAtOnce = kThreads / C::kKeys, kRounds = ceil_div(From::kChunks, kAtOnce);
    const uint32 key = threadIdx.x % C::kKeys, own = threadIdx.x / C::kKeys;
    const auto exists = [&](int round) {
      return (round + 1) * kAtOnce <= From::kChunks || round * kAtOnce + own < From::kChunks;
    };
    const auto widened = [](uint32 low, uint32 high) {
      return uint4{widen_pair<e4m3>(low, 0), widen_pair<e4m3>(low, 1), widen_pair<e4m3>(high, 0),
                   widen_pair<e4m3>(high, 1)};
    };
    uint4 codes[kRounds];
    UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (exists(round)) codes[round] = From::chunk(from, key, round * kAtOnce + own);
    }
    UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (!exists(round)) break;
      To::chunk(to, key, 2 * (round * kAtOnce + own)) = widened(codes[round].x, codes[round].y);
      To::chunk(to, key, 2 * (round * kAtOnce + own) + 1) = widened(codes[round].z, codes[round].w);
    }
  }

  static DEVICE void zero_unseen(char* values, const Mask<C>& mask, int first_key) {
    const uint32 key = threadIdx.x % C::kKeys;
    if (mask.has(first_key + key)) return;
    ROLLED
    for (int index = threadIdx.x / C::kKeys; index < Tiles::Values::kChunks; index += kThreads / C::kKeys) {
      Tiles::Values::chunk(values, key, index) = {};
    }
  }

  char* const memory_;
  Barriers& barriers_;
  int stage_ = 0;
  uint32 phase_ = 0;
};

}  // namespace fusemm::device::attention
