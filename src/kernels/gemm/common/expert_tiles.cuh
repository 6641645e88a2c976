// What the tile schedulers of a grouped matmul share. Only the device knows how many tokens each expert has, so every
// block works out the same table of running totals at its start, and looks its tiles up there.
#pragma once

#include "kernels/gemm/common/scheduler.cuh"

namespace fusemm::device {

/// A number for each expert, and then the total. Where experts share the rows, those that are left over make one more
/// expert, whose tiles have no steps.
template <class C>
using RunningTotals = uint32[C::kExperts + 2];

DEVICE uint32 token_clusters(const TileGrid& grid, uint32 count) {
  return divide(count + grid.cluster_tokens.value - 1, grid.cluster_tokens).quotient;
}

/// One lane's part of the experts, in the warp that builds the table.
template <class C>
class ExpertTiles {
 public:
  /// Waits for the kernel before, reads the counts, and fills `first_row`.
  DEVICE ExpertTiles(RunningTotals<C>& first_row, const TileGrid& grid, const auto& arguments) {
    const uint32 row_limit = C::kMasked ? kNoLimit : grid.tokens;
    pdl_wait();
    uint32 rows = 0;
    UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int count = first_ + i < C::kExperts ? C::count(arguments, first_ + i) : C::kMasked ? 0 : grid.tokens;
      clusters_[i] = least(greatest(count, 0), grid.tokens);
      rows = least(rows + clusters_[i], row_limit);
    }
    uint32 row = sum_below(rows, row_limit);
    UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (first_ + i < kEntries) first_row[first_ + i] = row;
      const uint32 count = least(clusters_[i], row_limit - row);
      row += count;
      clusters_[i] = token_clusters(grid, count);
    }
  }

  /// Fills `first_tile` with the totals of `tiles_of(expert, its clusters of tokens)`.
  DEVICE void add_up(RunningTotals<C>& first_tile, auto tiles_of) const {
    uint32 tiles = 0;
    UNROLL
    for (int i = 0; i < kEach; ++i) tiles += tiles_of(first_ + i, clusters_[i]);
    uint32 index = sum_below(tiles, kNoLimit);
    UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (first_ + i < kEntries) first_tile[first_ + i] = index;
      index += tiles_of(first_ + i, clusters_[i]);
    }
  }

  /// The last that starts at or before `index`, which passes over the empty ones.
  static DEVICE int expert_of(const RunningTotals<C>& first_tile, uint32 index) {
    int expert = 0;
    ROLLED
    for (int span = kEntries - 1; span > 1; span -= span / 2) {
      if (first_tile[expert + span / 2] <= index) expert += span / 2;
    }
    return expert;
  }

 private:
  static constexpr int kEntries = C::kExperts + 2, kEach = ceil_div(kEntries, 32);
  static constexpr uint32 kNoLimit = 1U << 30;

  const int first_ = lane_index() * kEach;
  uint32 clusters_[kEach];
};

}  // namespace fusemm::device
