// The tile scheduler of a grouped matmul with many tokens.
//
// An expert with one tile of tokens is *light*: its tiles wait for the memory. The others' are *heavy*, and wait for
// the tensor cores. Each kind has its queue, and the two are merged evenly so that neither goes idle.
#pragma once

#include "kernels/gemm/common/expert_tiles.cuh"

namespace fusemm::device {

template <class C>
struct GroupedScheduler {
  enum Queue { kLight, kHeavy };

  struct Table {
    RunningTotals<C> first_row, first_tile[2];
    uint32 tiles, tiles_with_steps;
    uint32 light_share;  ///< Of the latter, in units of 2^-31.
    uint32 busy_clusters;
  };

  const ClusterPosition& place;
  const Table& table;

  static DEVICE void build(Table& table, const TileGrid& grid, const auto& arguments) {
    if (warp_index() == 0) fill(table, grid, arguments);
    __syncthreads();
  }

  DEVICE uint32 first() const { return cluster_index() < stride() ? cluster_index() : count(); }
  DEVICE uint32 stride() const { return table.busy_clusters; }
  DEVICE uint32 count() const { return table.tiles; }
  DEVICE int steps(uint32 index) const { return C::kMasked || index < table.tiles_with_steps ? place.grid.k_steps : 0; }

  /// Raster groups go down an expert's tokens, whichever side they are on.
  DEVICE Work work(uint32 index) const {
    const TileGrid& grid = place.grid;
    const uint32 lights = lights_before(index);
    const Queue queue = lights_before(index + 1) > lights ? kLight : kHeavy;
    const uint32 in_queue = queue == kLight ? lights : index - lights;
    const int expert = ExpertTiles<C>::expert_of(table.first_tile[queue], in_queue);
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
            steps(index)};
  }

 private:
  static DEVICE void fill(Table& table, const TileGrid& grid, const auto& arguments) {
    const ExpertTiles<C> experts(table.first_row, grid, arguments);
    UNROLL
    for (int queue = kLight; queue <= kHeavy; ++queue) {
      experts.add_up(table.first_tile[queue], [&](int expert, uint32 clusters) {
        const bool is_light = clusters == 1 && expert < C::kExperts;
        return is_light == (queue == kLight) ? clusters * grid.strips.value : 0;
      });
    }
    __syncwarp();
    if (lane_index() == 0) sum_up(table);
  }

  static DEVICE void sum_up(Table& table) {
    const uint32 lights = table.first_tile[kLight][C::kExperts + 1];
    table.tiles = lights + table.first_tile[kHeavy][C::kExperts + 1];
    table.tiles_with_steps = lights + table.first_tile[kHeavy][C::kExperts];
    table.light_share = ceil_div<uint64>(uint64{lights} << 31, greatest(table.tiles_with_steps, 1U));
    table.busy_clusters = greatest(fewest_clusters(table.tiles_with_steps, cluster_count()),
                                   least(table.tiles - table.tiles_with_steps, cluster_count()));
  }

  DEVICE uint32 lights_before(uint32 index) const {
    return uint64{least(index, table.tiles_with_steps)} * table.light_share >> 31;
  }
};

}  // namespace fusemm::device
