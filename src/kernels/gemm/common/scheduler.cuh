// Tile schedulers, which tell each block its work. Of a family's generated configuration C they read:
//   A::kPartRows, B::kPartRows  the rows of the MMA's operands in one tile
//   kTransposed                 whether A holds the weights, and B the tokens
//   kElastic                    whether the launch chooses how many tokens a tile has
//   kGoesDownB                  whether a dense matmul's raster groups go down B, and not A
//   kSplitsK, kUnitSteps        whether a cluster may have several parts of K, and in units of how many stages
//   kExperts, kMasked, count()  for expert_tiles.cuh (backends/native/gemm/common/scheduler.h)
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/common/epilogue.cuh"
#include "kernels/gemm/common/tile_grid.cuh"

namespace fusemm::device {

struct WorkTile {
  int batch;
  int a_row, b_row;  ///< The first rows.
  int token_end;
  bool rereads_weights;  ///< Set for an expert with several tiles of tokens, which only the device can tell.

  template <class C>
  DEVICE Tile of_result() const {
    return C::kTransposed ? Tile{batch, b_row, a_row, token_end} : Tile{batch, a_row, b_row, token_end};
  }
};

/// One tile and one range of K, which counts stages. Main loops and loaders know no other.
struct Work {
  WorkTile tile;
  int k_begin, k_end;

  DEVICE int k_steps() const { return k_end - k_begin; }
};

struct ClusterPosition {
  const TileGrid& grid;
  int split_index;  ///< Which part of K.
  int m, n;         ///< Along the MMA's M and N.

  DEVICE ClusterPosition(const TileGrid& grid, int rank_in_cluster) : grid(grid) {
    const Division rank = divide(rank_in_cluster, grid.multicast_blocks);
    const Division within = divide(rank.remainder, grid.cluster_m);
    split_index = rank.quotient;
    m = within.remainder;
    n = within.quotient;
  }

  DEVICE int multicast_blocks() const { return grid.multicast_blocks.value; }
  DEVICE int split() const { return grid.split.value; }

  /// The stage at which a part of K starts, which is a multiple of `Unit`.
  template <int Unit = 1>
  DEVICE int k_at(int part) const {
    const int step = divide(part * ceil_div(grid.k_steps, Unit), grid.split).quotient * Unit;
    return Unit == 1 ? step : least(step, grid.k_steps);
  }

  /// This block's first rows, where its cluster is the `index`-th along that side.
  template <class C>
  DEVICE int first_a_row(int index) const {
    return (index * grid.cluster_m.value + m) * C::A::kPartRows;
  }
  template <class C>
  DEVICE int first_b_row(int index) const {
    return (index * grid.cluster_n + n) * (C::kElastic ? grid.tile_tokens : C::B::kPartRows);
  }
};

/// For a matmul whose sizes the host knows. Every scheduler has this interface.
template <class C>
struct DenseScheduler {
  struct Table {};

  const ClusterPosition& place;
  const Table& table;

  /// Called by the whole block, before any thread asks for work.
  static DEVICE void build(Table&, const TileGrid&, const auto&) {}

  /// A cluster takes the work from `first` to `count`, `stride` apart.
  DEVICE uint32 first() const { return cluster_index(); }
  DEVICE uint32 stride() const { return cluster_count(); }
  DEVICE uint32 count() const { return place.grid.raster.tiles; }

  /// Those of `work(index)`, found sooner.
  DEVICE int steps(uint32 index) const { return work(index).k_steps(); }

  DEVICE Work work(uint32 index) const {
    const TileGrid& grid = place.grid;
    const Raster& raster = grid.raster;
    const Division batch = divide(index, raster.tiles_per_batch);
    const Division group = divide(batch.remainder, raster.tiles_per_group);
    const Division within = group.quotient < raster.whole_groups ? divide(group.remainder, raster.group)
                                                                 : divide(group.remainder, raster.last_group);
    const int k_begin = C::kSplitsK ? place.k_at<C::kUnitSteps>(place.split_index) : 0;
    const int down = group.quotient * raster.group.value + within.remainder, across = within.quotient;
    const int b_row = place.first_b_row<C>(C::kGoesDownB ? down : across);
    return {{batch.quotient, place.first_a_row<C>(C::kGoesDownB ? across : down), b_row,
             C::kElastic ? least(grid.tokens, b_row + grid.tile_tokens) : grid.tokens},
            k_begin,
            C::kSplitsK ? place.k_at<C::kUnitSteps>(place.split_index + 1) : grid.k_steps};
  }
};

}  // namespace fusemm::device
