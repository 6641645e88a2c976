// What the host decides at launch for `tiled` and `streamed`. Plain C++: the host includes this too.
//
// wgmma multiplies a *left* operand of 64 rows by a *right* one of 8 to 256. Which of them holds the tokens is the
// kernel's choice, so the shared code speaks only of left and right.
#pragma once

#include "kernels/common/divisor.cuh"

namespace fusemm::device {

inline constexpr int kMostStages = 24;
inline constexpr int kBarrierBytes = 8 * (2 * kMostStages + 13);  ///< And the other small things in the header.

inline constexpr int kNoEdge = 0x7fffffff;

// Policies for L2.
inline constexpr unsigned long long kEvictNormal = 0x1000000000000000;
inline constexpr unsigned long long kEvictFirst = 0x12F0000000000000;

/// The fewest that do the jobs in as many rounds as all `clusters` would. Full rounds keep the memory evenly busy, and
/// idle SMs leave their power to the others.
#ifdef __CUDACC__
__device__
#endif
    constexpr unsigned
    fewest_clusters(unsigned jobs, unsigned clusters) {
  return jobs == 0 ? 1 : (jobs - 1) / ((jobs - 1) / clusters + 1) + 1;
}

struct Source {
  unsigned long long cache_policy;
  int batch_step;    ///< 0 where all batches read the same matrix.
  int immutable;     ///< Whether it may be read while the kernel before still runs.
  int part_lines;    ///< The lines of a slab that one block fetches for all those that share it.
  unsigned sharers;  ///< Their ranks, a bit each, counted from the first.
  int rows;          ///< Where loads stop short. kNoEdge if they must run into the end instead.
};

struct Schedule {
  Source left, right;
  int stages;
  int stage_bytes;  ///< What arrives for one stage of a whole tile.
  int steps;        ///< Stages along the whole depth.
  int scale_slabs;  ///< The same in slabs of 128.
  int tokens;
  /// A cluster is `split` teams, each with a part of the depth. A team has a block for each of some tiles,
  /// `team_left` by `team_right`, and fetches what they have in common once.
  Divisor split, team, team_left;
  int team_right;
  /// A job is one cluster's tiles. Jobs go down a band on the left before they move right, which keeps their operands
  /// in L2. Each batch has `whole_bands` of height `band`, and perhaps a lower one.
  unsigned jobs, whole_bands;
  Divisor jobs_per_batch, jobs_per_band, band, last_band;
  /// For groups: the tokens that a cluster takes, and the clusters that span the weights.
  Divisor cluster_tokens;
  unsigned weight_clusters;
  /// Where `streamed` gathers partial sums, counted from the ring's start. At 0 they must wait until it is drained.
  int exchange_offset;
  /// The next kernel may start when this many stages are left to fetch; 0 is at once. Then its first loads fill the
  /// pause between the two, and it finds one free place on every SM, not two on some.
  int handover_steps;
  /// The stages of weights that are brought into L2 once the kernel before has ended. The ring is full by then, and the
  /// memory would idle until a stage is free. Any sooner they would hold up that kernel's end.
  int prefetch_steps;
};

}  // namespace fusemm::device
