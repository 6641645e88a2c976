// Which tile a block takes next. C is the generated configuration (backends/native/gemm/sm90/source.cpp).
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/gemm/sm90/schedule.cuh"
#include "kernels/gemm/sm90/tma.cuh"

namespace fusemm::device {

/// One tile and one range of K.
struct Work {
  int batch;
  int a_row, b_row;  ///< The first rows.
  int first_step, steps;
  int token_end;
  bool rereads_weights;  ///< Set for an expert with several tiles of tokens, which only the device can tell.

  template <class C>
  DEVICE Tile tile() const {
    return C::kTransposed ? Tile{batch, b_row, a_row, token_end} : Tile{batch, a_row, b_row, token_end};
  }
};

/// A block's place in its cluster.
struct ClusterPosition {
  const Schedule& schedule;
  int split_index;  ///< Which part of K.
  int m, n;         ///< Along the MMA's M and N.

  DEVICE explicit ClusterPosition(const Schedule& s) : schedule(s) {
    const Division rank = divide(cluster_rank(), s.multicast_blocks);
    const Division within = divide(rank.remainder, s.cluster_m);
    split_index = rank.quotient;
    m = within.remainder;
    n = within.quotient;
  }

  DEVICE int multicast_blocks() const { return schedule.multicast_blocks.value; }
  DEVICE int split() const { return schedule.split.value; }

  /// This block's first rows, where its cluster is the `index`-th along that side.
  template <class C>
  DEVICE int first_a_row(int index) const {
    return (index * schedule.cluster_m.value + m) * C::A::kPartRows;
  }
  template <class C>
  DEVICE int first_b_row(int index) const {
    return (index * schedule.cluster_n + n) * C::B::kPartRows;
  }

  DEVICE Multicast a_multicast() const { return multicast(schedule.a, n, split_index * multicast_blocks() + m); }
  DEVICE Multicast b_multicast() const { return multicast(schedule.b, m, cluster_rank() - m); }

 private:
  static DEVICE Multicast multicast(const OperandParams& params, int index, int first_rank) {
    return {index * params.block_lines,
            static_cast<uint16>(params.multicast_mask <= 1 ? 0 : params.multicast_mask << first_rank)};
  }
};

/// The tile scheduler of a matmul whose sizes the host knows. GroupedScheduler (grouped_scheduler.cuh) has the same
/// interface.
template <class C>
struct DenseScheduler {
  struct Table {};

  const ClusterPosition& place;
  const Table& table;

  /// Called by one warp, before the barriers are published.
  static DEVICE void build(Table&, const Schedule&, const auto&) {}

  /// A cluster takes the tiles from `first` to `count`, `stride` apart.
  DEVICE uint32 first() const { return cluster_index(); }
  DEVICE uint32 stride() const { return cluster_count(); }
  DEVICE uint32 count() const { return place.schedule.tiles; }
  DEVICE int steps(uint32) const { return place.schedule.k_steps; }

  DEVICE Work work(uint32 index) const {
    const Schedule& s = place.schedule;
    const Division batch = divide(index, s.tiles_per_batch);
    const Division group = divide(batch.remainder, s.tiles_per_group);
    const Division within = group.quotient < s.whole_groups ? divide(group.remainder, s.raster_group)
                                                            : divide(group.remainder, s.last_group);
    const int first_step = divide(place.split_index * s.k_steps, s.split).quotient;
    return {batch.quotient,
            place.first_a_row<C>(group.quotient * s.raster_group.value + within.remainder),
            place.first_b_row<C>(within.quotient),
            first_step,
            divide((place.split_index + 1) * s.k_steps, s.split).quotient - first_step,
            s.tokens};
  }
};

}  // namespace fusemm::device
