// The tile scheduler of a grouped matmul. Only the device knows how many tokens each expert has, so every block works
// out the same table at its start, and looks its tiles up there.
//
// An expert with one tile of tokens is *light*: its tiles wait for the memory. The others' are *heavy*, and wait for
// the tensor cores. Each kind has its queue, and the two are merged evenly so that neither goes idle.
#pragma once

#include "kernels/gemm/common/scheduler.cuh"

namespace fusemm::device {

template <class C>
struct GroupedScheduler {
  /// Where experts share the rows, those that are left over make one more. Its tiles come last, and have no steps.
  static constexpr int kEntries = C::kExperts + 2;
  enum Queue { kLight, kHeavy };

  struct Table {
    uint32 first_row[kEntries], first_tile[2][kEntries];  ///< Running totals.
    uint32 tiles, tiles_with_steps;
    uint32 light_share;  ///< Of the latter, in units of 2^-31.
    uint32 busy_clusters;
  };

  const ClusterPosition& place;
  const Table& table;

  static DEVICE void build(Table& table, const TileGrid& grid, const auto& arguments) {
    constexpr int kEach = ceil_div(kEntries, 32);
    constexpr uint32 kNoLimit = 1U << 30;
    const uint32 row_limit = C::kMasked ? kNoLimit : grid.tokens;
    const int first = lane_index() * kEach;
    pdl_wait();
    uint32 counts[kEach];
    uint32 rows = 0;
    UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int count = first + i < C::kExperts ? C::count(arguments, first + i) : C::kMasked ? 0 : grid.tokens;
      counts[i] = least(greatest(count, 0), grid.tokens);
      rows = least(rows + counts[i], row_limit);
    }
    uint32 row = sum_below(rows, row_limit);
    const auto tiles_of = [&](int i, int queue) {
      const bool is_light = counts[i] == 1 && first + i < C::kExperts;
      return is_light == (queue == kLight) ? counts[i] * grid.weight_clusters : 0;
    };
    UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (first + i < kEntries) table.first_row[first + i] = row;
      const uint32 count = least(counts[i], row_limit - row);
      row += count;
      counts[i] = token_clusters(grid, count);
    }
    UNROLL
    for (int queue = kLight; queue <= kHeavy; ++queue) {
      uint32 tiles = 0;
      UNROLL
      for (int i = 0; i < kEach; ++i) tiles += tiles_of(i, queue);
      uint32 index = sum_below(tiles, kNoLimit);
      UNROLL
      for (int i = 0; i < kEach; index += tiles_of(i++, queue)) {
        if (first + i < kEntries) table.first_tile[queue][first + i] = index;
      }
    }
    __syncwarp();
    if (lane_index() == 0) sum_up(table);
  }

  DEVICE uint32 first() const { return cluster_index() < stride() ? cluster_index() : count(); }
  DEVICE uint32 stride() const { return table.busy_clusters; }
  DEVICE uint32 count() const { return table.tiles; }

  /// Raster groups go down an expert's tokens, whichever side they are on.
  DEVICE Work work(uint32 index) const {
    const TileGrid& grid = place.grid;
    const uint32 lights = lights_before(index);
    const Queue queue = lights_before(index + 1) > lights ? kLight : kHeavy;
    const uint32 in_queue = queue == kLight ? lights : index - lights;
    const int expert = expert_of(table.first_tile[queue], in_queue);
    const int count = table.first_row[expert + 1] - table.first_row[expert];
    const int first_row = C::kMasked ? 0 : table.first_row[expert];
    const Division group = divide(in_queue - table.first_tile[queue][expert], grid.raster.tiles_per_group);
    const uint32 top = group.quotient * grid.raster.group.value;
    const uint32 height = least(grid.raster.group.value, token_clusters(grid, count) - top);
    const int tokens = top + group.remainder % height, weights = group.remainder / height;
    return {{least(expert, C::kExperts - 1),
             C::kTransposed ? place.first_a_row<C>(weights) : first_row + place.first_a_row<C>(tokens),
             C::kTransposed ? first_row + place.first_b_row<C>(tokens) : place.first_b_row<C>(weights),
             first_row + count, height > 1},
            0,
            C::kMasked || index < table.tiles_with_steps ? grid.k_steps : 0};
  }

 private:
  static DEVICE uint32 token_clusters(const TileGrid& grid, uint32 count) {
    return divide(count + grid.cluster_tokens.value - 1, grid.cluster_tokens).quotient;
  }

  static DEVICE void sum_up(Table& table) {
    const uint32 lights = table.first_tile[kLight][kEntries - 1];
    table.tiles = lights + table.first_tile[kHeavy][kEntries - 1];
    table.tiles_with_steps = lights + table.first_tile[kHeavy][C::kExperts];
    table.light_share = ceil_div<uint64>(uint64{lights} << 31, greatest(table.tiles_with_steps, 1U));
    table.busy_clusters = greatest(fewest_clusters(table.tiles_with_steps, cluster_count()),
                                   least(table.tiles - table.tiles_with_steps, cluster_count()));
  }

  DEVICE uint32 lights_before(uint32 index) const {
    return uint64{least(index, table.tiles_with_steps)} * table.light_share >> 31;
  }

  /// The last that starts at or before `index`, which passes over the empty ones.
  static DEVICE int expert_of(const uint32 (&first_tile)[kEntries], uint32 index) {
    int expert = 0;
    ROLLED
    for (int span = kEntries - 1; span > 1; span -= span / 2) {
      if (first_tile[expert + span / 2] <= index) expert += span / 2;
    }
    return expert;
  }
};

}  // namespace fusemm::device
