// The main loop for sm_100a and sm_103a, with the queries on M and the accumulators in tensor memory. One thread starts
// the products, and four warps have a quarter of the rows each. docs/internals/blackwell.md says how it was checked.
//
// C also provides kBoxKeys, kValueParts and kColumns. Shared memory holds the queries and then the cache. Tensor memory
// holds the scores, which the weights overwrite, and then the sums. Values of more than 256 dimensions need M = 64:
// their second half goes in the lanes which that leaves free, with a copy of the weights.
#pragma once

#include "kernels/attention/kernel.cuh"
#include "kernels/attention/tcgen05/accumulators.cuh"
#include "kernels/attention/tma/cache.cuh"
#include "kernels/attention/tma/queries.cuh"

namespace fusemm::device::attention {

template <class C>
class Tcgen05Loop {
  using O = typename C::Orientation;
  using Major = tcgen05::Major;
  static constexpr int kKeyBlocks = C::kKeys / 16, kPartSize = C::kValueSize / C::kValueParts;
  /// The manual lays out only whole slabs of values. What follows the last dimension is summed too, and never read.
  static constexpr int kPartColumns = ceil_div(kPartSize, 64) * 64;
  /// So many blocks of 16 sums pass through the registers at a time.
  static constexpr int kBatch = kPartSize % 64 == 0 ? 4 : kPartSize % 32 == 0 ? 2 : 1;
  static constexpr auto kOperands = kSame<typename C::Half, f16> ? tcgen05::Operands::F16 : tcgen05::Operands::BF16;
  /// A step's two products are the two phases of one barrier.
  static constexpr uint32 kScored = 0, kSummed = 1;
  using Softmax = RunningSoftmax<C, kKeyBlocks>;
  using QueryTile = typename StagedQueries<C>::Tile;
  using Keys = typename CacheRing<C>::Tiles::Keys;
  using Values = typename CacheRing<C>::Tiles::Values;
  static_assert(C::kWarps == 4 && C::kRows * C::kValueParts <= 128 && C::kKeys + kPartColumns <= C::kColumns);
  static_assert(C::kCluster == 1, "a block would hold its columns while it waits for others that have none");

 public:
  using Maps = CacheMaps;

  struct Shared {
    typename CacheRing<C>::Barriers ring;
    Barrier multiplied;
    uint32 columns;  ///< Their address.
  };

  DEVICE Tcgen05Loop(const Problem& p, const Maps& maps, char* memory, Shared& shared)
      : p_(p), maps_(maps), memory_(memory), shared_(shared), cache_(memory + QueryTile::kBytes, shared.ring) {
    maps.prefetch<C>();
    if (threadIdx.x == 0) shared.multiplied.init(1);
    publish_barriers(1);
  }

  DEVICE void allocate() {
    if (warp_ == 0) {
      tcgen05::allocate(shared_.columns, C::kColumns);
      tcgen05::stop_allocating();
    }
    tcgen05::sync_block();
    columns_ = shared_.columns;
  }

  DEVICE ~Tcgen05Loop() {
    tcgen05::sync_block();
    if (warp_ == 0) tcgen05::deallocate(columns_, C::kColumns);
  }

  DEVICE void attend(const Segment& segment, auto after_start) {
    const int first_row = O::Rows::kLanes * warp_;
    const uint32 quarter = tcgen05::address_of(O::Rows::first_lane(warp_), 0);
    // Rows do not mix, so those of a warp that has none may hold anything.
    const bool has_rows = first_row < segment.rows;
    CacheLoader<C> loader(p_, maps_, segment);
    Softmax softmax(p_, segment);
    StagedQueries<C> queries{};
    if (has_rows) queries.load(p_, segment, first_row);
    cache_.fill(loader, 0, C::kStages);
    after_start();
    float gains[O::kOctets];
    queries.store(memory_, first_row, gains);
    tma_store_fence();
    softmax.start(p_, segment, first_row, gains);

    const Mask<C> mask(p_, segment);
    ROLLED
    for (int key = segment.first_key; key < segment.end; key += C::kKeys) {
      const bool has_sums = key > segment.first_key;
      const char* tiles = cache_.acquire(loader, mask, key);
      multiply(kScored, [&] { start_scores(tiles); });
      if (has_rows) weigh(softmax, key, quarter, has_sums);
      multiply(kSummed, [&] { start_sums(tiles + CacheRing<C>::Tiles::kValueOffset, has_sums); });
      cache_.release(loader);
    }

    __syncthreads();
    if (has_rows) {
      float* const records = reinterpret_cast<float*>(memory_) + first_row * kRecordFloats<C>;
      write_sums(records, quarter, segment.first_key < segment.end);
      softmax.write_tails(records);
    }
    tma_store_fence();  // The next segment's keys go where these lie.
  }

 private:
  /// The scores are where the first part's weights will be.
  DEVICE uint32 weights_at(int part) const { return columns_ + tcgen05::address_of(O::Rows::kLanes * part, 0); }
  DEVICE uint32 sums_at(int dimension) const {
    return weights_at(dimension / kPartSize) + C::kKeys + dimension % kPartSize;
  }

  template <class Tile>
  static DEVICE uint64 descriptor_of(const char* tile, Major major) {
    return tcgen05::matrix_descriptor(shared_address(tile), major, Tile::kSlabBytes);
  }

  /// Called by all threads, of which one calls `start`. Returns once its products are done.
  DEVICE void multiply(uint32 phase, auto start) const {
    tcgen05::sync_block();
    if (warp_ == 0 && is_elected()) {
      start();
      tcgen05::commit(shared_.multiplied);
    }
    __syncwarp();
    tcgen05::wait_for_commit(shared_.multiplied, phase);
  }

  DEVICE void start_scores(const char* keys) const {
    constexpr uint32 kInstruction = tcgen05::instruction_descriptor<C::kRows, C::kKeys>(kOperands, Major::K);
    const uint64 a = descriptor_of<QueryTile>(memory_, Major::K), b = descriptor_of<Keys>(keys, Major::K);
    UNROLL
    for (int k = 0; k < C::kKeySize / 16; ++k)
      tcgen05::multiply(weights_at(0), a + QueryTile::dimensions(k), b + Keys::dimensions(k), kInstruction, k > 0);
  }

  DEVICE void start_sums(const char* values, bool has_sums) const {
    constexpr uint32 kInstruction = tcgen05::instruction_descriptor<C::kRows, kPartColumns>(kOperands, Major::MN);
    UNROLL
    for (int part = 0; part < C::kValueParts; ++part) {
      const uint64 b = descriptor_of<Values>(values, Major::MN) + Values::dimensions(part * kPartSize / 16);
      UNROLL
      for (int k = 0; k < kKeyBlocks; ++k) {
        tcgen05::multiply(sums_at(part * kPartSize), weights_at(part) + 8 * k, b + Values::lines(k), kInstruction,
                          has_sums || k > 0);
      }
    }
  }

  DEVICE void weigh(Softmax& softmax, int first_key, uint32 quarter, bool has_sums) const {
    typename Softmax::Scores scores = load_accumulators<O, kKeyBlocks>(quarter + weights_at(0));
    typename Softmax::Weights weights;
    float fading[1]{1};
    softmax.weigh(scores, first_key, weights, [&](const float(&own)[1]) { fading[0] = own[0]; });
    UNROLL
    for (int part = 0; part < C::kValueParts; ++part) store_weights<O>(quarter + weights_at(part), weights);
    if (has_sums && __any_sync(kAllLanes, fading[0] != 1)) fade_sums(quarter, fading);
    tcgen05::wait_for_stores();
  }

  DEVICE void fade_sums(uint32 quarter, const float (&fading)[1]) const {
    ROLLED
    for (int dimension = 0; dimension < C::kValueSize; dimension += 16 * kBatch) {
      Accumulators<O, kBatch> sums = load_accumulators<O, kBatch>(quarter + sums_at(dimension));
      sums.fade(fading);
      store_accumulators(quarter + sums_at(dimension), sums);
    }
  }

  DEVICE void write_sums(float* records, uint32 quarter, bool has_sums) const {
    ROLLED
    for (int dimension = 0; dimension < C::kValueSize; dimension += 16 * kBatch) {
      Accumulators<O, kBatch> sums{};
      if (has_sums) sums = load_accumulators<O, kBatch>(quarter + sums_at(dimension));
      sums.template write<C>(records + dimension, [](int outer) { return outer; });
    }
  }

  const Problem& p_;
  const Maps& maps_;
  char* const memory_;
  Shared& shared_;
  CacheRing<C> cache_;
  const int warp_ = warp_index();
  uint32 columns_;
};

}  // namespace fusemm::device::attention
