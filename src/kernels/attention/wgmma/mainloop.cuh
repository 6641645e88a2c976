// The main loop for many rows on Hopper. Each warpgroup has 64 rows, so an M tile of 128 takes two. Values of more than
// 256 dimensions take two as well: both have the same rows and half of the dimensions, and the first works out the
// weights for both.
//
// C also provides kBoxKeys, kValueParts, and the instructions ScoreMma and ValueMma. Shared memory holds the queries,
// the relay if there are two parts, and then the cache. With fewer than 64 rows, wgmma takes what follows the queries
// for the others, whose results nobody reads.
#pragma once

#include "kernels/attention/kernel.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/tma/cache.cuh"
#include "kernels/attention/tma/queries.cuh"
#include "kernels/common/wgmma.cuh"

namespace fusemm::device::attention {

/// Takes a step's weights from each thread of the first warpgroup to the same thread of the second.
template <int KeyBlocks>
struct Relay {
  uint4 weights[KeyBlocks][kWarpgroup];
  float2 fadings[kWarpgroup];

  /// Called by all threads.
  DEVICE void pass(bool has_them, Octet (&own)[KeyBlocks][2], float (&fading)[2]) {
    __syncthreads();
    if (has_them) post(own, fading);
    __syncthreads();
    if (!has_them) take(own, fading);
  }

  DEVICE void post(const Octet (&own)[KeyBlocks][2], const float (&fading)[2]) {
    UNROLL
    for (int i = 0; i < KeyBlocks; ++i) {
      weights[i][threadIdx.x] = {own[i][0].halves[0], own[i][1].halves[0], own[i][0].halves[1], own[i][1].halves[1]};
    }
    fadings[threadIdx.x] = {fading[0], fading[1]};
  }

  DEVICE void take(Octet (&own)[KeyBlocks][2], float (&fading)[2]) const {
    const int thread = threadIdx.x % kWarpgroup;
    UNROLL
    for (int i = 0; i < KeyBlocks; ++i) {
      const uint4 words = weights[i][thread];
      own[i][0] = {words.x, words.z};
      own[i][1] = {words.y, words.w};
    }
    fading[0] = fadings[thread].x;
    fading[1] = fadings[thread].y;
  }
};

template <class C>
class WgmmaLoop {
  static constexpr int kKeyBlocks = C::kKeys / 16, kValueBlocks = C::kValueSize / C::kValueParts / 16;
  static constexpr bool kRelays = C::kValueParts > 1;
  using Softmax = RunningSoftmax<C, kKeyBlocks>;
  using Sums = Accumulators<QueriesOnM, kValueBlocks>;
  using QueryTile = typename StagedQueries<C>::Tile;
  using Tiles = typename CacheRing<C>::Tiles;
  /// Nothing can start before the queries have come, and they share the way with the steps that are fetched meanwhile.
  static constexpr int kEarlySteps = QueryTile::kBytes > 32 << 10 ? 1 : C::kStages;

 public:
  using Maps = CacheMaps;
  using Shared = typename CacheRing<C>::Barriers;

  DEVICE WgmmaLoop(const Problem& p, const Maps& maps, char* memory, Shared& shared)
      : p_(p),
        maps_(maps),
        memory_(memory),
        cache_(memory + QueryTile::kBytes + (kRelays ? sizeof(Relay<kKeyBlocks>) : 0), shared) {
    maps.prefetch<C>();
  }

  DEVICE void attend(const Segment& segment, auto after_start) {
    const int warp = warp_index(), part = kRelays ? warp / 4 : 0, first_row = 16 * (kRelays ? warp % 4 : warp);
    const bool has_rows = first_row < C::kRows;
    CacheLoader<C> loader(p_, maps_, segment);
    Softmax softmax(p_, segment);
    StagedQueries<C> queries{};
    if (part == 0 && has_rows) queries.load(p_, segment, first_row);
    cache_.fill(loader, 0, kEarlySteps);
    after_start();
    float gains[2]{};
    if (part == 0 && has_rows) queries.store(memory_, first_row, gains);
    softmax.start(p_, segment, first_row, gains);
    tma_store_fence();
    __syncthreads();
    cache_.fill(loader, kEarlySteps, C::kStages);

    const Mask<C> mask(p_, segment);
    auto& relay = *reinterpret_cast<Relay<kKeyBlocks>*>(memory_ + QueryTile::kBytes);
    Sums sums{};
    ROLLED
    for (int key = segment.first_key; key < segment.end; key += C::kKeys) {
      const char* tiles = cache_.acquire(loader, mask, key);
      typename Softmax::Weights weights{};
      float fading[2]{1, 1};
      if (part == 0) {
        typename Softmax::Scores scores = scores_of(memory_ + first_row / kWgmmaM * kWgmmaM * 128, tiles);
        softmax.weigh(scores, key, weights, [&](const float(&own)[2]) { fading[0] = own[0], fading[1] = own[1]; });
      }
      if constexpr (kRelays) relay.pass(part == 0, weights, fading);
      if (has_rows && __any_sync(kAllLanes, fading[0] != 1 || fading[1] != 1)) sums.fade(fading);
      add_values(sums, weights, tiles + Tiles::kValueOffset + part * kValueBlocks / 4 * Tiles::Values::kSlabBytes);
      cache_.release(loader);
    }

    __syncthreads();
    if (!has_rows) return;
    float* const records = reinterpret_cast<float*>(memory_) + first_row * kRecordFloats<C>;
    sums.template write<C>(records + part * kValueBlocks * 16, [](int outer) { return outer; });
    if (part == 0) softmax.write_tails(records);
    tma_store_fence();  // The next segment's keys go where these lie.
  }

 private:
  template <class Tile>
  static DEVICE uint64 descriptor_of(const char* tile) {
    return matrix_descriptor(origin_of(shared_address(tile)), Tile::kSlabBytes);
  }

  template <int Blocks>
  static DEVICE float (&flat(Accumulators<QueriesOnM, Blocks>& accumulators))[8 * Blocks] {
    return reinterpret_cast<float(&)[8 * Blocks]>(accumulators.at);
  }

  static DEVICE typename Softmax::Scores scores_of(const char* queries, const char* keys) {
    const uint64 a = descriptor_of<QueryTile>(queries), b = descriptor_of<typename Tiles::Keys>(keys);
    typename Softmax::Scores scores;
    wgmma_fence();
    UNROLL
    for (int k = 0; k < C::kKeySize / 16; ++k) {
      C::ScoreMma::issue(flat(scores), a + QueryTile::dimensions(k), b + Tiles::Keys::dimensions(k), k > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(scores.at);
    return scores;
  }

  static DEVICE void add_values(Sums& sums, const typename Softmax::Weights& weights, const char* values) {
    const uint64 b = descriptor_of<typename Tiles::Values>(values);
    uint32 a[kKeyBlocks][4];
    UNROLL
    for (int i = 0; i < 4 * kKeyBlocks; ++i) a[i / 4][i % 4] = weights[i / 4][i % 2].halves[i / 2 % 2];
    fence_operand(a);
    fence_operand(sums.at);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < kKeyBlocks; ++k) C::ValueMma::issue(flat(sums), a[k], b + Tiles::Values::lines(k), true);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(sums.at);
  }

  const Problem& p_;
  const Maps& maps_;
  char* const memory_;
  CacheRing<C> cache_;
};

}  // namespace fusemm::device::attention
