// What the host decides at launch for `tiled` and `streamed`. Plain C++: the host includes this too.
//
// wgmma multiplies an A operand of 64 rows (its M) by a B operand of 8 to 256 (its N). Which of them holds the tokens
// is the kernel's choice, so the shared code speaks only of A and B.
#pragma once

#include "kernels/common/cache_policy.cuh"
#include "kernels/gemm/common/prologue_params.cuh"
#include "kernels/gemm/common/tile_grid.cuh"

namespace fusemm::device {

inline constexpr int kMostStages = 24;
inline constexpr int kBarrierBytes = 8 * (2 * kMostStages + 18);  ///< And the other small things in the header.

inline constexpr int kFinishBarrier = 15;  ///< The consumers', for the grid's maxima.

/// An *elastic* kernel leaves the width of B to the launch, as a multiple of this.
inline constexpr int kElasticStep = 8;

inline constexpr int kNoEdge = 0x7fffffff;

struct OperandParams {
  unsigned long long cache_policy;
  int batch_step;           ///< 0 where all batches read the same matrix.
  int immutable;            ///< Whether it may be read while the kernel before still runs.
  int block_lines;          ///< The lines of an atom that one block fetches for all those that share it.
  unsigned multicast_mask;  ///< Their ranks, a bit each, counted from the first.
  int tile_rows;            ///< Of one part.
  int rows;                 ///< Where loads stop short. kNoEdge if they must run into the end instead.
};

struct Schedule {
  OperandParams a, b;
  int stages;
  int stage_bytes;                   ///< What arrives for one stage of a whole tile.
  int stage_pitch, staging_buffers;  ///< Only elastic kernels need to be told.
  TileGrid grid;
  /// Where `streamed` gathers partial sums, counted from the pipeline's start. At 0 they must wait until it is drained.
  int reduction_offset;
  /// The next kernel may start when this many stages are left to fetch; 0 is at once. Then its first loads fill the
  /// pause between the two, and it finds one free place on every SM, not two on some.
  int pdl_trigger_steps;
  /// The stages of weights that are brought into L2 once the kernel before has ended. The pipeline is full by then, and
  /// the memory would idle until a stage is free. Any sooner they would hold up that kernel's end.
  int prefetch_steps;
  char* partial_sums;  ///< Of stream-K, with a count of the helpers that have written those of each tile.
  unsigned* arrivals;
  PrologueParams prologue;
  unsigned prefetch_cycles;  ///< During the prologue, from one of a block's stages of weights to the next.
};

}  // namespace fusemm::device
