// The tile scheduler of a grouped matmul with few tokens. Clusters take the tiles in turn, expert by expert, so that
// those of one expert read its weights at the same time. The tiles of left-over rows cost little, and are shared out
// apart.
//
// With a combine (C::kCombines), tiles are counted through all the experts of one strip of columns before the next, and
// each cluster takes an equal run of them. So few clusters write any one strip, and the last of them can combine it.
#pragma once

#include "kernels/gemm/common/expert_tiles.cuh"

namespace fusemm::device {

template <class C>
struct StripScheduler {
  struct Share {
    uint32 per_strip;
    uint32 first, count;  ///< This cluster's.
  };

  struct Table {
    RunningTotals<C> first_row, first_tile;
    Share shares[2];  ///< Of the experts' tiles, and of those of the left-over rows.
  };

  const ClusterPosition& place;
  const Table& table;

  static DEVICE void build(Table& table, const TileGrid& grid, const auto& arguments) {
    if (warp_index() == 0) fill(table, grid, arguments);
    __syncthreads();
  }

  DEVICE uint32 first() const { return 0; }
  DEVICE uint32 stride() const { return 1; }
  DEVICE uint32 count() const { return table.shares[0].count + table.shares[1].count; }
  DEVICE uint32 tiles_per_strip() const { return table.first_tile[C::kExperts + 1]; }

  DEVICE int steps(uint32 turn) const {
    return turn < table.shares[0].count ? place.k_at(place.split_index + 1) - place.k_at(place.split_index) : 0;
  }

  /// Whether the cluster's next tile may be in another strip.
  DEVICE bool ends_run(uint32 turn) const {
    const Share& share = share_of(turn);
    const uint32 next = index_of(turn) + 1;
    return next == share.first + share.count || next % share.per_strip == 0;
  }

  DEVICE Work work(uint32 turn) const {
    const bool is_real = turn < table.shares[0].count;
    const Share& share = share_of(turn);
    const uint32 index = index_of(turn);
    const Division by_experts = divide(index, place.grid.strips);
    const uint32 strip = C::kCombines ? index / share.per_strip : by_experts.remainder;
    const uint32 tile =
        (C::kCombines ? index % share.per_strip : by_experts.quotient) + (is_real ? 0 : table.shares[0].per_strip);
    const int expert = ExpertTiles<C>::expert_of(table.first_tile, tile);
    const int count = table.first_row[expert + 1] - table.first_row[expert];
    const int first_row = C::kMasked ? 0 : table.first_row[expert];
    const int k_begin = place.k_at(place.split_index);
    return {{least(expert, C::kExperts - 1), place.first_a_row<C>(strip),
             first_row + place.first_b_row<C>(tile - table.first_tile[expert]), first_row + count, count > C::kMmaN},
            k_begin,
            k_begin + steps(turn)};
  }

 private:
  static DEVICE void fill(Table& table, const TileGrid& grid, const auto& arguments) {
    ExpertTiles<C>(table.first_row, grid, arguments).add_up(table.first_tile, [](int, uint32 tiles) { return tiles; });
    __syncwarp();
    if (lane_index() >= 2) return;
    const uint32 real = table.first_tile[C::kExperts];
    const uint32 per_strip = lane_index() == 0 ? real : table.first_tile[C::kExperts + 1] - real;
    const auto [each, extra] = divide(per_strip * grid.strips.value, grid.clusters);
    const int cluster = cluster_index(), first = C::kCombines ? cluster * each + least(cluster, extra) : cluster;
    table.shares[lane_index()] = {per_strip, uint32(first), uint32(each + (cluster < extra))};
  }

  DEVICE const Share& share_of(uint32 turn) const { return table.shares[turn >= table.shares[0].count]; }
  DEVICE uint32 index_of(uint32 turn) const {
    const uint32 within = turn < table.shares[0].count ? turn : turn - table.shares[0].count;
    return share_of(turn).first + within * (C::kCombines ? 1 : cluster_count());
  }
};

}  // namespace fusemm::device
