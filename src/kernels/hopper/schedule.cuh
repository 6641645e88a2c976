// What the host decides at launch for `tiled` and `streamed`. Plain C++: the host includes this too.
//
// wgmma multiplies a *left* operand of 64 rows by a *right* one of 8 to 256. Which of them holds the tokens is the
// kernel's choice, so the shared code speaks only of left and right.
#pragma once

namespace fusemm::device {

inline constexpr int kMostStages = 24;
inline constexpr int kBarrierBytes = 8 * (2 * kMostStages + 4);

struct Source {
  unsigned long long cache_policy;
  int batch_step;  ///< 0 where all batches read the same matrix.
  int immutable;   ///< Whether it may be read while the kernel before still runs.
};

struct Schedule {
  Source left, right;
  int stages;
  int stage_bytes;  ///< What arrives for one stage.
  int steps;        ///< Stages along the whole depth.
  /// A cluster covers this many tiles each way, and fetches what they have in common once.
  int cluster_left, cluster_right;
  int split;  ///< It has this many blocks for each tile, each with a part of the depth.
  /// The clusters that cover the result, each way.
  int left_count, right_count, batches;
  int band;  ///< Clusters go down this many on the left before they move right, which keeps their operands in L2.
  int knob[4];
};

}  // namespace fusemm::device
