// The jobs of a grouped matmul. Only the device knows how many tokens each expert has, so every block works out the
// same table at its start, and looks its jobs up there.
//
// An expert with one tile of tokens is *light*: its jobs wait for the memory. The others' are *heavy*, and wait for the
// tensor cores. Each kind has its queue, and the two are merged evenly so that both parts of the GPU always have work.
#pragma once

#include "kernels/gemm/sm90/placement.cuh"

namespace fusemm::device {

template <class C>
struct GroupedJobs {
  /// Where groups share the rows, those that are left over make one more. Its jobs come last, and have no steps.
  static constexpr int kEntries = C::kGroups + 2;
  enum Queue { kLight, kHeavy };

  struct Table {
    uint32 first_row[kEntries], first_job[2][kEntries];  ///< Running totals.
    uint32 jobs, jobs_with_steps;
    uint32 light_share;  ///< Of the latter, in units of 2^-31.
    uint32 busy_clusters;
  };

  const Placement& place;
  const Table& table;

  static DEVICE void build(Table& table, const Schedule& s, const auto& arguments) {
    constexpr int kEach = ceil_div(kEntries, 32);
    constexpr uint32 kNoLimit = 1U << 30;
    const uint32 row_limit = C::kMasked ? kNoLimit : s.tokens;
    const int first = lane_index() * kEach;
    wait_for_previous_kernel();
    uint32 counts[kEach];
    uint32 rows = 0;
    UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int count = first + i < C::kGroups ? C::count(arguments, first + i) : C::kMasked ? 0 : s.tokens;
      counts[i] = least(greatest(count, 0), s.tokens);
      rows = least(rows + counts[i], row_limit);
    }
    uint32 row = sum_below(rows, row_limit);
    const auto jobs_of = [&](int i, int queue) {
      const bool is_light = counts[i] == 1 && first + i < C::kGroups;
      return is_light == (queue == kLight) ? counts[i] * s.weight_clusters : 0;
    };
    UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (first + i < kEntries) table.first_row[first + i] = row;
      const uint32 count = least(counts[i], row_limit - row);
      row += count;
      counts[i] = token_clusters(s, count);
    }
    UNROLL
    for (int queue = kLight; queue <= kHeavy; ++queue) {
      uint32 jobs = 0;
      UNROLL
      for (int i = 0; i < kEach; ++i) jobs += jobs_of(i, queue);
      uint32 job = sum_below(jobs, kNoLimit);
      UNROLL
      for (int i = 0; i < kEach; job += jobs_of(i++, queue)) {
        if (first + i < kEntries) table.first_job[queue][first + i] = job;
      }
    }
    __syncwarp();
    if (lane_index() == 0) sum_up(table);
  }

  DEVICE uint32 first() const { return cluster_index() < stride() ? cluster_index() : count(); }
  DEVICE uint32 stride() const { return table.busy_clusters; }
  DEVICE uint32 count() const { return table.jobs; }
  DEVICE int steps(uint32 job) const { return C::kMasked || job < table.jobs_with_steps ? place.schedule.steps : 0; }

  /// Bands go down an expert's tokens, whichever side they are on.
  DEVICE Work work(uint32 job) const {
    const Schedule& s = place.schedule;
    const uint32 lights = lights_before(job);
    const Queue queue = lights_before(job + 1) > lights ? kLight : kHeavy;
    const uint32 in_queue = queue == kLight ? lights : job - lights;
    const int group = group_of(table.first_job[queue], in_queue);
    const int count = table.first_row[group + 1] - table.first_row[group];
    const int first_row = C::kMasked ? 0 : table.first_row[group];
    const Division band = divide(in_queue - table.first_job[queue][group], s.jobs_per_band);
    const uint32 top = band.quotient * s.band.value;
    const uint32 height = least(s.band.value, token_clusters(s, count) - top);
    const int tokens = top + band.remainder % height, weights = band.remainder / height;
    return {least(group, C::kGroups - 1),
            C::kTransposed ? place.first_left<C>(weights) : first_row + place.first_left<C>(tokens),
            C::kTransposed ? first_row + place.first_right<C>(tokens) : place.first_right<C>(weights),
            0,
            steps(job),
            first_row + count,
            height > 1};
  }

 private:
  static DEVICE uint32 token_clusters(const Schedule& s, uint32 count) {
    return divide(count + s.cluster_tokens.value - 1, s.cluster_tokens).quotient;
  }

  static DEVICE void sum_up(Table& table) {
    const uint32 lights = table.first_job[kLight][kEntries - 1];
    table.jobs = lights + table.first_job[kHeavy][kEntries - 1];
    table.jobs_with_steps = lights + table.first_job[kHeavy][C::kGroups];
    table.light_share = ceil_div<uint64>(uint64{lights} << 31, greatest(table.jobs_with_steps, 1U));
    table.busy_clusters = greatest(fewest_clusters(table.jobs_with_steps, cluster_count()),
                                   least(table.jobs - table.jobs_with_steps, cluster_count()));
  }

  DEVICE uint32 lights_before(uint32 job) const {
    return uint64{least(job, table.jobs_with_steps)} * table.light_share >> 31;
  }

  /// The last that starts at or before `job`, which passes over the empty ones.
  static DEVICE int group_of(const uint32 (&first_job)[kEntries], uint32 job) {
    int group = 0;
    ROLLED
    for (int span = kEntries - 1; span > 1; span -= span / 2) {
      if (first_job[group + span / 2] <= job) group += span / 2;
    }
    return group;
  }
};

}  // namespace fusemm::device
