// The jobs of a grouped product. Only the device knows how many tokens each expert has, so every block works out the
// same table at its start, and looks its jobs up there.
#pragma once

#include "kernels/hopper/placement.cuh"

namespace fusemm::device {

template <class C>
struct GroupedJobs {
  /// Where groups share the rows, those that are left over make one more, whose tiles have no steps.
  static constexpr int kEntries = C::kGroups + 2;

  /// Running totals.
  struct Table {
    uint32 first_row[kEntries], first_job[kEntries];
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
    uint32 jobs = 0;
    UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (first + i < kEntries) table.first_row[first + i] = row;
      const uint32 count = least(counts[i], row_limit - row);
      row += count;
      counts[i] = token_clusters(s, count) * s.weight_clusters;
      jobs += counts[i];
    }
    uint32 job = sum_below(jobs, kNoLimit);
    UNROLL
    for (int i = 0; i < kEach; job += counts[i++]) {
      if (first + i < kEntries) table.first_job[first + i] = job;
    }
  }

  DEVICE uint32 count() const { return table.first_job[kEntries - 1]; }
  DEVICE int steps(uint32 job) const {
    return C::kMasked || job < table.first_job[C::kGroups] ? place.schedule.steps : 0;
  }

  /// Bands go down an expert's tokens, whichever side they are on.
  DEVICE Work work(uint32 job) const {
    const Schedule& s = place.schedule;
    const int group = group_of(job);
    const int count = table.first_row[group + 1] - table.first_row[group];
    const int first_row = C::kMasked ? 0 : table.first_row[group];
    const Division band = divide(job - table.first_job[group], s.jobs_per_band);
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

  /// The last that starts at or before `job`, which passes over the empty ones.
  DEVICE int group_of(uint32 job) const {
    int group = 0;
    ROLLED
    for (int span = kEntries - 1; span > 1; span -= span / 2) {
      if (table.first_job[group + span / 2] <= job) group += span / 2;
    }
    return group;
  }
};

}  // namespace fusemm::device
