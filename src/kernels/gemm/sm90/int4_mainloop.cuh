// A consumer warpgroup's pass along the depth, with 4-bit weights on the left. They are decoded in registers, one
// batch of instructions ahead of the tensor cores.
//
// With C::kPromoted the codes are multiplied as they are and each group's partial sums are scaled, which is exact, and
// less work when tokens are few. Otherwise the weights are scaled and the sums chained.
#pragma once

#include "kernels/gemm/sm90/dense_mainloop.cuh"
#include "kernels/gemm/sm90/int4_decode.cuh"
#include "kernels/gemm/sm90/int4_feed.cuh"

namespace fusemm::device {

template <class C>
class Int4Mainloop {
  using Feed = typename C::Left;
  using Scale = typename Feed::Scale;
  using Zero = typename Feed::Zero;
  using Offset = typename Feed::Offset;
  using Decoder = typename C::Decoder;
  using Half = typename C::Activation;
  static_assert(C::kBlocks == Feed::kParts, "a warpgroup has one block of each part");

  static constexpr int kWordsPerMma = 4 / Decoder::kRegistersPerWord;
  static constexpr int kMmaDepth = kWordsPerMma * Feed::kWordDepth;
  /// The depth over which the tensor cores sum before a promotion. FP8 sums must not run past 128 terms.
  static constexpr int kRunDepth = least(Scale::kSpan, kWordsPerMma == 2 ? 128 : C::kDepth);
  static constexpr int kBatchDepth =
      least(least(C::kMmasInFlight / C::kBlocks * kMmaDepth, C::kDepth / 2), C::kPromoted ? kRunDepth : C::kDepth);
  static constexpr int kBatchMmas = kBatchDepth / kMmaDepth;
  /// Only 4-bit zero points are sure to be small and whole enough for the decoder. Others are subtracted after it.
  static constexpr bool kWholeZero = !Zero::kPresent || Zero::Type::kBits == 4;
  static constexpr bool kScalesWeights = !C::kPromoted && (Scale::kPresent || Offset::kPresent);
  /// Wide runs last long enough to hide the decoding of the next. After narrow ones it goes faster among the additions.
  static constexpr bool kDecodesAhead = C::kBlocks * C::kChunk > 64;

  using Fragments = uint32[C::kBlocks][kBatchMmas][4];

 public:
  static DEVICE void run(Sums<C>& sums, Ring<C>& ring, int first_row, int steps) {
    Int4Mainloop(sums, ring, first_row).multiply(steps);
  }

 private:
  DEVICE Int4Mainloop(Sums<C>& sums, Ring<C>& ring, int first_row)
      : sums_(sums),
        ring_(ring),
        first_block_(first_row / kBlockRows),
        row_(first_row + static_cast<int>(threadIdx.x % kWarpgroup / 4 * 2)) {}

  DEVICE void multiply(int steps) {
    auto& target = C::kPromoted ? partial_ : sums_;
    clear(sums_.chunks);
    clear(partial_.chunks);
    clear(run_scales_);
    Fragments fragments[2];
    int previous = 0;
    ROLLED
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      ring_.wait_until_full();
      UNROLL
      for (int depth = 0; depth < C::kDepth; depth += kBatchDepth) {
        Fragments& batch = fragments[depth / kBatchDepth % 2];
        decode(batch, depth);
        pin(batch);
        const bool starts_run = C::kPromoted && depth % kRunDepth == 0;
        const bool frees_previous = depth == 0 && step > 0;
        if (starts_run) {
          if (kDecodesAhead) keep_order();
          wait_for_mmas<0>();
          if (frees_previous) ring_.release(previous);
          promote();
          read_run_scales(depth);
        }
        begin_mmas();
        UNROLL
        for (int i = 0; i < kBatchMmas; ++i) {
          const uint64 right = C::Right::descriptor(ring_.right_origin(), 0, depth / kMmaDepth + i);
          UNROLL
          for (int block = 0; block < C::kBlocks; ++block) {
            C::Mma::issue(target.chunks[block][0], batch[block][i], right, !starts_run || i > 0);
          }
        }
        commit_mmas();
        wait_for_mmas<1>();
        if (frees_previous && !C::kPromoted) ring_.release(previous);
      }
      previous = ring_.stage();
    }
    wait_for_mmas<0>();
    if constexpr (C::kPromoted) promote();
    pin(sums_.chunks);
    ring_.release(previous);
    if constexpr (!kScalesWeights) remove_gain();
  }

  DEVICE void decode(Fragments& batch, int first_depth) {
    UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      UNROLL
      for (int w = 0; w < kBatchDepth / Feed::kWordDepth; ++w) {
        const int depth = first_depth + w * Feed::kWordDepth;
        read_group(block, depth);
        // Codes are read a unit ahead, which hides the latency of shared memory.
        const int unit = depth / Feed::kUnitDepth;
        if (depth == 0) read_codes(block, 0);
        if (depth % Feed::kUnitDepth == 0 && depth + Feed::kUnitDepth < C::kDepth) read_codes(block, unit + 1);
        const uint32 word = codes_[block][unit % 2].word[depth % Feed::kUnitDepth / Feed::kWordDepth];
        UNROLL
        for (int r = 0; r < Decoder::kRegistersPerWord; ++r) {
          const Row& row = rows_[block][r % 2];
          uint32 weights = row.decoder.decode(word, r % 2, r / 2);
          if constexpr (!kWholeZero) weights = fma_pairs<Half>(weights, twice<Half>(1), row.minus_zero);
          if constexpr (kScalesWeights) weights = fma_pairs<Half>(weights, row.scale, row.offset);
          batch[block][w / kWordsPerMma][w % kWordsPerMma * 2 + r] = weights;
        }
      }
    }
  }

  DEVICE const char* part(int block) const { return ring_.left_tile() + block * Feed::kPartBytes; }

  DEVICE void read_codes(int block, int unit) {
    codes_[block][unit % 2] = Feed::codes(part(block), first_block_, unit);
  }

  /// Takes up whichever group values change at this depth.
  DEVICE void read_group(int block, int depth) {
    UNROLL
    for (int i = 0; i < 2; ++i) {
      Row& row = rows_[block][i];
      if (depth % Zero::kSpan == 0) {
        const auto zero = value_of<Zero>(block, i, depth, 0);
        row.decoder.set_zero(i, Feed::Weights::kConstantZero + (kWholeZero ? static_cast<int>(zero) : 0));
        if constexpr (!kWholeZero) row.minus_zero = twice<Half>(zero * -Decoder::kGain);
      }
      if constexpr (kScalesWeights) {
        if (depth % Scale::kSpan == 0) row.scale = twice<Half>(value_of<Scale>(block, i, depth, 1) / Decoder::kGain);
        if (depth % Offset::kSpan == 0) row.offset = twice<Half>(value_of<Offset>(block, i, depth, -0.F));
      }
    }
  }

  template <class Section>
  DEVICE auto value_of(int block, int i, int depth, float otherwise) const {
    if constexpr (Section::kPresent) {
      return Section::pair(part(block), row_, depth)[i];
    } else {
      return otherwise;
    }
  }

  DEVICE void read_run_scales(int depth) {
    UNROLL
    for (int i = 0; i < 2 * C::kBlocks; ++i) run_scales_[i / 2][i % 2] = value_of<Scale>(i / 2, i % 2, depth, 1);
  }

  /// Adds the run that the tensor cores have finished.
  DEVICE void promote() {
    pin(partial_.chunks);
    UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      UNROLL
      for (int i = 0; i < C::kChunk / 2; ++i) {
        sums_.chunks[block][0][i] += partial_.chunks[block][0][i] * run_scales_[block][i / 2 % 2];
      }
    }
    pin(sums_.chunks);
    pin(partial_.chunks);
  }

  DEVICE void remove_gain() {
    UNROLL
    for (auto& block : sums_.chunks) {
      UNROLL
      for (float& sum : block[0]) sum *= 1 / Decoder::kGain;
    }
  }

  /// What decoding one of this thread's rows needs. The words hold a 16-bit number twice.
  struct Row {
    Decoder decoder;
    uint32 minus_zero, scale, offset;
  };

  Sums<C>& sums_;
  Ring<C>& ring_;
  const int first_block_;
  const int row_;  ///< This thread's first, within a part. Its second is the next.
  Sums<C> partial_;
  float run_scales_[C::kBlocks][2];
  Row rows_[C::kBlocks][2];
  Words<16> codes_[C::kBlocks][2];
};

}  // namespace fusemm::device
