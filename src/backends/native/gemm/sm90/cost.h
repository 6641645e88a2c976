#pragma once

#include <span>

#include "backends/native/gemm/sm90/config.h"

namespace fusemm::native::sm90 {

/// What L2 holds while other data stream through it. Each of its halves has a copy.
inline constexpr double kKeptBytes = 24e6;

/// The model's constants, fitted to an H100 over many shapes (docs/internals/kernels.md). Times are in nanoseconds.
struct Machine {
  // Tensor cores, for one instruction: by its rows of B, by the shared memory that it reads, and a promotion.
  double mma_per_row = 0.234;
  double mma_per_read_byte = 0.00515;
  double promotion_per_row = 0.0213;
  double scaling_per_row = 0.00939, fine_scaling_per_row = 0.285;  ///< More, with a scale for each block or each row.
  // Decoding 4-bit weights, for one word in each thread of a warpgroup.
  double half_word = 17.9, half_word_per_token = 0.0943;
  double fp8_word = 11.8, fp8_word_per_token = 0.0807;
  // What one warpgroup cannot hide by itself, for each stage and for each of its instructions.
  double stage_latency = 55.3, mma_latency = 4.65, promotion_latency = 9.67;
  double scales_latency = 34.9;  ///< For each atom of a few tokens' block scales, with no other warpgroup on the SM.
  // Memory.
  double sm_bytes_per_ns = 176;
  double load_latency = 740, miss_latency = 366;  ///< From L2, and more from the GPU's memory.
  double short_run_penalty = 0.00963;             ///< Of reading weights 128 bytes at a time.
  double reread_penalty = 0.204;        ///< Of several clusters asking for the same weights at about the same time.
  double starving_bytes = 478000;       ///< With only so much asked for at a time, the memory has half its speed.
  double power_per_l2_byte = 1.16e-05;  ///< Traffic takes power, which a busy GPU then lacks for its clock.
  double power_per_reread_byte = 0.0001;
  /// The memory waits for these shares of each tile's end, and of the last tile's multiplying.
  double stalled_share = 0.396, tail_share = 0.199;
  double lopsided_penalty = 0.021;  ///< Of SMs with a block fewer than others, which leave the memory to those.
  // Ends of a tile, and of the kernel.
  double staged_per_byte = 0.0232, scattered_per_element = 0.048, per_subtile = 28.3, tile_overhead = 338;
  double reduction_per_element = 0.192, per_split = 183;
  double tiled_cluster = 728, streamed_cluster = 219, tiled_cold_start = 899, streamed_cold_start = 2750;
  double launch = 372, shared_start = 189, crowding = 1020;
  /// The memory idles between two kernels, unless the second has about this much to preload.
  double memory_pause = 1100, bridging_bytes = 9.02e+06;
  double preload_share = 0.206;  ///< Of the time of those loads, for which they hold up the kernel before.
  /// Limits that are close add up somewhat: they combine as norms of these orders, within an SM and over the GPU.
  double softness = 4.88, outer_softness = 7.2;
};

/// `batch` matmuls of `m` tokens each. A load is a list of these.
struct Share {
  double batch, m;
};

/// The bytes that the order of tiles has the GPU's memory deliver more than once.
double reread_bytes(const Problem& problem, const Config& config, const Layout& layout);

/// The time of one launch in a chain of such launches.
double estimate_us(const Problem& problem, const Config& config, const Layout& layout, std::span<const Share> load,
                   const Machine& machine = {});
/// With experts, whose load is unknown, the mean over an even and a skewed one.
double estimate_us(const Problem& problem, const Config& config, const Layout& layout);

}  // namespace fusemm::native::sm90
