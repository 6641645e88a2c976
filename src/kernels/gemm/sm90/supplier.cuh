// What TMA cannot do for a stage of narrow weights: bringing in scales, zero points and offsets whose rows are not
// contiguous, and reordering the tokens. The warps that fill the epilogue's vectors take turns at the stages.
#pragma once

#include "kernels/common/memory.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace fusemm::device {

template <class C>
class Supplier {
  using Loader = typename C::A;

 public:
  /// For the warps after the producer's, numbered from 0.
  DEVICE Supplier(Pipeline<C>& pipeline, int warp) : pipeline_(pipeline), turns_away_(warp) {}

  /// Calls `fill_vectors` after each warp's first stage, when it holds up neither the start of the tile nor its end.
  DEVICE void supply(const auto& arguments, const Work& work, auto fill_vectors) {
    if constexpr (Loader::kIsSupplied) {
      ROLLED
      for (int step = work.k_begin; step < work.k_end; ++step, pipeline_.advance()) {
        if (step == work.k_begin + kWarps) fill_vectors();
        if (turns_away_-- > 0) continue;
        turns_away_ = kWarps - 1;
        fence_operand(lane_);  // Or every address is kept from stage to stage, in more registers than there are.
        pipeline_.wait_until_empty();
        if constexpr (Loader::Scale::kIsSupplied) copy<typename Loader::Scale>(arguments, work.tile, step);
        if constexpr (Loader::Zero::kIsSupplied) copy<typename Loader::Zero>(arguments, work.tile, step);
        if constexpr (Loader::Offset::kIsSupplied) copy<typename Loader::Offset>(arguments, work.tile, step);
        if constexpr (Loader::kReordersTokens) reorder_tokens();
        __syncwarp();
        if (kArrivingLanes > 1 || lane_index() == 0) pipeline_.full().arrive();
      }
    }
    if (!Loader::kIsSupplied || work.k_steps() <= kWarps) fill_vectors();
  }

 private:
  static constexpr int kWarps = C::kVectorThreads / 32;

  /// A lane takes 32 elements of a token at a time, which are half of a swizzled line.
  DEVICE void reorder_tokens() const {
    pipeline_.wait_until_landed();
    ROLLED
    for (uint32 i = lane_; i < C::kMmaN * C::kTileK / 32; i += 32) {
      const uint32 token = i % C::kMmaN, half_line = i / C::kMmaN;
      const uint32 start = (half_line / 2 * C::kMmaN + token) * 128 + (half_line % 2 * 4 ^ token % 8) * 16;
      const auto chunk = [&](int j) { return reinterpret_cast<Words<16>*>(pipeline_.b_tile() + (start ^ j * 16)); };
      const Words<16> chunks[] = {*chunk(0), *chunk(1), *chunk(2), *chunk(3)};
      UNROLL
      for (int j = 0; j < 4; ++j) *chunk(j) = Loader::Codes::reorder(chunks, j);
    }
    tma_store_fence();  // wgmma reads through the same proxy.
  }

  /// Lanes lie along the rows. What is past the end becomes 0, since it may be another row's NaN.
  template <class Section>
  DEVICE void copy(const auto& arguments, const WorkTile& tile, int step) const {
    using Bits = typename Section::Type::Bits;
    constexpr int kVector = least(Section::kVector, Section::kGroups);
    using Vector = Run<typename Section::Stored, kVector>;
    constexpr int kStrips = Loader::kPartRows / 32, kLoads = Loader::kParts * kStrips;
    constexpr int kTogether = least(kLoads, 16 / ceil_div<int>(sizeof(Vector), 4));
    __builtin_assume(lane_ >= 0 && lane_ < 32);
    if (!Section::kImmutable) pdl_wait();
    ROLLED
    for (int first = 0; first < Section::kGroups; first += kVector) {
      const int group = Section::first_group(step) + first;
      Bits* const line = reinterpret_cast<Bits*>(pipeline_.a_tile() + Section::kStart + first * Section::kGroupBytes);
      UNROLL
      for (int done = 0; done < kLoads; done += kTogether) {
        Vector vectors[kTogether] = {};
        UNROLL
        for (int i = done; i < least(done + kTogether, kLoads); ++i) {
          const int row = tile.a_row + i % kStrips * 32 + lane_;
          if (row < arguments.columns && group < Section::groups(arguments)) {
            const int part = i / kStrips;
            vectors[i - done] = Vector::load(Section::buffer(arguments, part),
                                             Section::offset(arguments, part, tile.batch, row, group));
          }
        }
        UNROLL
        for (int i = done; i < least(done + kTogether, kLoads); ++i) {
          Bits* const place = line + i / kStrips * (Loader::kPartBytes / sizeof(Bits)) + i % kStrips * 32 + lane_;
          UNROLL
          for (int j = 0; j < kVector; ++j) place[j * Loader::kPartRows] = Section::bits_of(vectors[i - done], j);
        }
      }
    }
  }

  Pipeline<C>& pipeline_;
  int turns_away_;
  int lane_ = lane_index();
};

}  // namespace fusemm::device
