// Which tile a block takes for each job. C is the generated configuration (backends/native/gemm/sm90/source.cpp).
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/gemm/sm90/schedule.cuh"
#include "kernels/gemm/sm90/tma.cuh"

namespace fusemm::device {

/// One tile and one range of the depth.
struct Work {
  int batch;
  int left, right;  ///< The first rows.
  int first_step, steps;
  int token_end;
  bool rereads_weights;  ///< Set for an expert with several tiles of tokens, which only the device can tell.

  template <class C>
  DEVICE Tile tile() const {
    return C::kTransposed ? Tile{batch, right, left, token_end} : Tile{batch, left, right, token_end};
  }
};

/// A block's place in its cluster.
struct Placement {
  const Schedule& schedule;
  int part;  ///< Which team.
  int left, right;

  DEVICE explicit Placement(const Schedule& s) : schedule(s) {
    const Division team = divide(cluster_rank(), s.team);
    const Division within = divide(team.remainder, s.team_left);
    part = team.quotient;
    left = within.remainder;
    right = within.quotient;
  }

  DEVICE int team() const { return schedule.team.value; }
  DEVICE int split() const { return schedule.split.value; }

  /// This block's first rows, where its cluster is the `index`-th along that side.
  template <class C>
  DEVICE int first_left(int index) const {
    return (index * schedule.team_left.value + left) * C::Left::kPartRows;
  }
  template <class C>
  DEVICE int first_right(int index) const {
    return (index * schedule.team_right + right) * C::Right::kPartRows;
  }

  DEVICE Sharing left_sharing() const { return sharing(schedule.left, right, part * team() + left); }
  DEVICE Sharing right_sharing() const { return sharing(schedule.right, left, cluster_rank() - left); }

 private:
  static DEVICE Sharing sharing(const Source& source, int index, int first_rank) {
    return {index * source.part_lines, static_cast<uint16>(source.sharers <= 1 ? 0 : source.sharers << first_rank)};
  }
};

/// The jobs of a matmul whose sizes the host knows. GroupedJobs (groups.cuh) has the same interface.
template <class C>
struct EvenJobs {
  struct Table {};

  const Placement& place;
  const Table& table;

  /// Called by one warp, before the barriers are published.
  static DEVICE void build(Table&, const Schedule&, const auto&) {}

  /// A cluster takes the jobs from `first` to `count`, `stride` apart.
  DEVICE uint32 first() const { return cluster_index(); }
  DEVICE uint32 stride() const { return cluster_count(); }
  DEVICE uint32 count() const { return place.schedule.jobs; }
  DEVICE int steps(uint32) const { return place.schedule.steps; }

  DEVICE Work work(uint32 job) const {
    const Schedule& s = place.schedule;
    const Division batch = divide(job, s.jobs_per_batch);
    const Division band = divide(batch.remainder, s.jobs_per_band);
    const Division within =
        band.quotient < s.whole_bands ? divide(band.remainder, s.band) : divide(band.remainder, s.last_band);
    const int first_step = divide(place.part * s.steps, s.split).quotient;
    return {batch.quotient,
            place.first_left<C>(band.quotient * s.band.value + within.remainder),
            place.first_right<C>(within.quotient),
            first_step,
            divide((place.part + 1) * s.steps, s.split).quotient - first_step,
            s.tokens};
  }
};

}  // namespace fusemm::device
