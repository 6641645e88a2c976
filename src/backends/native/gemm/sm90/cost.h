#pragma once

#include <array>
#include <span>

#include "backends/native/gemm/common/load.h"
#include "backends/native/gemm/common/stream_k.h"
#include "backends/native/gemm/sm90/config.h"

namespace fusemm::native::sm90 {

/// The constants that depend on how a kernel keeps its SMs busy. Times are in nanoseconds.
struct LoopCosts {
  // Tensor cores, for one instruction: by its rows of B, by the shared memory that it reads, and a promotion.
  double mma_per_row;
  double mma_per_read_byte;
  double promotion_per_row;
  double scaling_per_row;  ///< More, with a scale for each block.
  // Decoding 64 rows by 16 of K, to a 16-bit type or to FP8.
  double half_decoding, half_decoding_per_token;
  double fp8_decoding, fp8_decoding_per_token;
  double per_decoding_instruction;  ///< For each that a register needs beyond those of 4-bit integers.
  // What one warpgroup cannot hide by itself, for each stage and for each of its instructions.
  double stage_latency, mma_latency, promotion_latency;
  // Memory.
  double sm_bytes_per_ns;
  double load_latency, miss_latency;  ///< From L2, and more from the GPU's memory.
  double short_run_penalty;           ///< Of reading weights 128 bytes at a time.
  double reread_penalty;              ///< Of several clusters asking for the same weights at about the same time.
  double starving_bytes;              ///< With only so much asked for at a time, the memory has half its speed.
  double power_per_l2_byte;           ///< Traffic takes power, which a busy GPU then lacks for its clock.
  double power_per_reread_byte;
  /// The memory waits for these shares of each tile's end, and of the last tile's multiplying.
  double stalled_share, tail_share;
  // Ends of a tile, and of the kernel.
  double staged_per_byte, scattered_per_element, per_subtile, tile_overhead;
  double launch, persistent_cold_start;
  /// The memory idles between two kernels, unless the second has about this much to preload.
  double memory_pause, bridging_bytes;
  /// Limits that are close add up somewhat: they combine as norms of these orders, within an SM and over the GPU.
  double softness, outer_softness;
};

/// The model's constants, which are fitted to many shapes (docs/internals/kernels.md).
struct CostConstants {
  LoopCosts streaming;          ///< For `streamed`, and for experts.
  double fine_scaling_per_row;  ///< With a scale for each row of B.
  double scales_latency;        ///< For each atom of a few tokens' block scales, with no other warpgroup on the SM.
  double lopsided_penalty;      ///< Of SMs with a block fewer than others, which leave the memory to those.
  double reduction_per_element, per_split;
  double streamed_cluster, streamed_cold_start;
  double shared_start, crowding;
  double preload_share;  ///< Of the time of preloading, for which it holds up the kernel before.

  /// Dense `tiled` keeps its SMs steadily busy. TMA's writes then compete with the reads of shared memory, and each
  /// SM's tensor cores with the others' for power.
  LoopCosts steady;
  double per_written_byte, power_per_busy_sm;
  double weight_cluster, token_cluster;  ///< By the operand that a cluster shares.
  double per_piece_token;                ///< More decoding, where a wide tile is promoted in pieces.
  double read_penalty;                   ///< It keeps the memory less busy than `streamed` does.
  double last_end_share;                 ///< No loads at all go on during the last tile's end.
  // Stream-K, beyond what the split of a last wave allows for.
  double stream_k_overhead, per_partial_byte;
  double helper_reread_share;  ///< Of the weights that helpers ask for at different times, those that L2 has lost.
};

/// What the model knows of one GPU.
struct GpuModel {
  std::string_view name;  ///< A part of the name that the driver gives it.
  double l2_kept_bytes;   ///< What L2 holds while other data stream through it. Each of its halves has a copy.
  std::array<double, 9> usable_share;  ///< Of the SMs, by cluster size: a cluster lies within one GPC.
  CostConstants fitted;
};

/// A GPU that has not been measured gets the H100's.
const GpuModel& gpu_model(const plan::Target& target);

/// The bytes that the order of tiles has the GPU's memory deliver more than once.
double reread_bytes(const Problem& problem, const Config& config, const Layout& layout);

/// How stream-K shares out a dense matmul on `tiled`.
LastWave last_wave(const Problem& problem, const Config& config, const Layout& layout);

/// The time of one launch in a chain of such launches.
double estimate_us(const Problem& problem, const Config& config, const Layout& layout, std::span<const Share> load,
                   const CostConstants& constants);
/// With experts, whose load is unknown, the mean over an even and a skewed one.
double estimate_us(const Problem& problem, const Config& config, const Layout& layout);

}  // namespace fusemm::native::sm90
