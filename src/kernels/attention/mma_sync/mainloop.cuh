// The main loop for sm_80 and later, with 16 of the M tile for each warp. With few rows the time is that of reading the
// cache, which mma.sync keeps up with; unlike wgmma it lets each warp go its own way.
#pragma once

#include "kernels/attention/kernel.cuh"
#include "kernels/attention/mma_sync/cache.cuh"
#include "kernels/attention/softmax.cuh"

namespace fusemm::device::attention {

template <class C>
class MmaSyncLoop {
  using O = typename C::Orientation;
  using Pipeline = CachePipeline<C>;
  static constexpr bool kShared = O::kWarpsShareKeys;
  static constexpr int kKeyBlocks = kShared ? C::kKeys / 16 : 1;
  using Softmax = RunningSoftmax<C, kKeyBlocks>;
  using Queries = QueryRow<C, C::kKeySize / 8>[O::kOctets];

 public:
  struct Maps {};
  struct Shared {};

  DEVICE MmaSyncLoop(const Problem& p, const Maps&, char* memory, Shared&) : p_(p), memory_(memory) {}

  DEVICE void attend(const Segment& segment, auto after_start) const {
    const auto sync_readers = [] { kShared ? __syncthreads() : __syncwarp(); };
    const int warp = warp_index();
    const int first_row = kShared ? 16 * warp : 0, key_offset = kShared ? 0 : 16 * warp;
    char* const memory = memory_ + (kShared ? 0 : warp * C::kWarpBytes);

    // Loads return in order, so those of the pages, the queries and the scales go ahead of the cache's.
    Pipeline pipeline(p_, segment, memory, warp);
    Softmax softmax(p_, segment);
    Queries queries;
    UNROLL
    for (int i = 0; i < O::kOctets; ++i) {
      queries[i].template load<Pipeline::kRun>(p_, segment, first_row + 8 * i + lane_index() / 4,
                                               [](int run) { return Pipeline::key_dimension(run); });
    }
    ROLLED
    for (int step = 0; step < C::kStages; ++step) pipeline.fetch(step, step);
    after_start();
    float gains[O::kOctets];
    UNROLL
    for (int i = 0; i < O::kOctets; ++i) gains[i] = queries[i].convert();
    softmax.start(p_, segment, first_row, gains);

    Accumulators<O, C::kValueSize / 16> sums{};
    int stage = 0;
    ROLLED
    for (int step = 0, key = segment.first_key; key < segment.end; ++step, key += C::kKeys) {
      pipeline.wait();
      sync_readers();
      if ((!kShared || first_row < segment.rows) && key + key_offset < segment.end) {
        typename Softmax::Scores scores = scores_of(queries, pipeline, stage);
        typename Softmax::Weights weights;
        softmax.weigh(scores, key + key_offset, weights, [&](const auto& fading) { sums.fade(fading); });
        for_each_fragment<C::kValueSize>(
            [&](int keys, int index, auto& fragments) { pipeline.read_values(fragments, stage, 16 * keys, index); },
            [&](int keys, int block, const Fragment& values) {
              O::template multiply<typename C::Half>(sums.at[block], values, weights[keys]);
            });
      }
      sync_readers();
      pipeline.fetch(step + C::kStages, stage);
      stage = stage + 1 == C::kStages ? 0 : stage + 1;
    }
    sync_readers();
    float* const records = reinterpret_cast<float*>(memory) + first_row * kRecordFloats<C>;
    sums.template write<C>(records, [](int outer) { return Pipeline::value_dimension(outer); });
    softmax.write_tails(records);
  }

 private:
  template <int Size>
  static DEVICE void for_each_fragment(auto read, auto use) {
    UNROLL
    for (int first = 0; first < Size / 16; first += Pipeline::kFragments) {
      UNROLL
      for (int keys = 0; keys < kKeyBlocks; ++keys) {
        Fragment fragments[Pipeline::kFragments];
        read(keys, first / Pipeline::kFragments, fragments);
        UNROLL
        for (int i = 0; i < least(Pipeline::kFragments, Size / 16 - first); ++i) use(keys, first + i, fragments[i]);
      }
    }
  }

  static DEVICE typename Softmax::Scores scores_of(const Queries& queries, const Pipeline& pipeline, int stage) {
    // A lone tile of scores is summed in two halves, so that its instructions need not wait for one another.
    constexpr int kChains = kKeyBlocks * O::kOctets == 1 ? 2 : 1;
    typename Softmax::Scores chains[kChains]{};
    for_each_fragment<C::kKeySize>(
        [&](int keys, int index, auto& fragments) { pipeline.read_keys(fragments, stage, 16 * keys, index); },
        [&](int keys, int block, const Fragment& fragment) {
          Octet rows[O::kOctets];
          UNROLL
          for (int i = 0; i < O::kOctets; ++i) rows[i] = {queries[i].pairs[2 * block], queries[i].pairs[2 * block + 1]};
          O::template multiply<typename C::Half>(chains[block % kChains].at[keys], fragment, rows);
        });
    if constexpr (kChains == 2) {
      UNROLL
      for (int e = 0; e < 4; ++e) chains[0].at[0][0][e] += chains[1].at[0][0][e];
    }
    return chains[0];
  }

  const Problem& p_;
  char* const memory_;
};

}  // namespace fusemm::device::attention
