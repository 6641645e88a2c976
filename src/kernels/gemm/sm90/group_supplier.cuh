// Scales, zero points and offsets of narrow weights in a layout that TMA cannot turn into a stage's. The warps that
// fill the epilogue's vectors take turns to bring in a stage of them, and arrive at its barrier beside the producer.
//
// Such GroupValues provide:
//   Stored, kVector                   their type in memory, and how many groups one load can take
//   kImmutable                        whether they may be read while the kernel before still runs
//   groups(p)                         how many there are along K
//   load(p, part, batch, row, group)  a Run of them
#pragma once

#include "kernels/common/memory.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace fusemm::device {

template <class C>
class GroupSupplier {
  using Loader = typename C::A;

 public:
  /// For kVectorThreads threads, numbered by `thread`.
  DEVICE GroupSupplier(Pipeline<C>& pipeline, int thread) : pipeline_(pipeline), turns_away_(thread / 32) {}

  DEVICE void supply(const auto& arguments, const Work& work) {
    if constexpr (Loader::kIsSupplied) {
      ROLLED
      for (int step = work.k_begin; step < work.k_end; ++step, pipeline_.advance()) {
        if (turns_away_-- > 0) continue;
        turns_away_ = kVectorThreads / 32 - 1;
        pipeline_.wait_until_empty();
        if constexpr (Loader::Scale::kIsSupplied) copy<typename Loader::Scale>(arguments, work.tile, step);
        if constexpr (Loader::Zero::kIsSupplied) copy<typename Loader::Zero>(arguments, work.tile, step);
        if constexpr (Loader::Offset::kIsSupplied) copy<typename Loader::Offset>(arguments, work.tile, step);
        __syncwarp();
        if (lane_index() == 0) pipeline_.full().arrive();
      }
    }
  }

 private:
  /// Lanes lie along the rows. What is past the end becomes 0, since it may be another row's NaN.
  template <class Section>
  DEVICE void copy(const auto& arguments, const WorkTile& tile, int step) const {
    using Bits = typename Section::Type::Bits;
    constexpr int kVector = least(Section::kVector, Section::kGroups);
    using Vector = Run<typename Section::Stored, kVector>;
    constexpr int kStrips = Loader::kPartRows / 32, kLoads = Loader::kParts * kStrips;
    // These warps have few registers.
    constexpr int kTogether = least(kLoads, 12 / ceil_div<int>(sizeof(Vector), 4));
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
          const int row = tile.a_row + i % kStrips * 32 + lane_index();
          if (row < arguments.columns && group < Section::groups(arguments)) {
            vectors[i - done] =
                Section::template load<kVector>(arguments, i / kStrips, tile.batch, row, group);
          }
        }
        UNROLL
        for (int i = done; i < least(done + kTogether, kLoads); ++i) {
          Bits* const place = line + i / kStrips * (Loader::kPartBytes / sizeof(Bits)) + i % kStrips * 32 + lane_index();
          UNROLL
          for (int j = 0; j < kVector; ++j) place[j * Loader::kPartRows] = bits_of<Section>(vectors[i - done], j);
        }
      }
    }
  }

  /// Nibbles become bytes, so that no two lanes write to the same.
  template <class Section>
  static DEVICE auto bits_of(const auto& vector, int i) {
    using Type = typename Section::Type;
    if constexpr (kSame<Type, typename Section::Stored>) {
      return vector.template as<Plain<typename Type::Bits>>(i);
    } else {
      return Type::encode(vector[i]);
    }
  }

  Pipeline<C>& pipeline_;
  int turns_away_;
};

}  // namespace fusemm::device
