#pragma once

#include "backends/native/hopper/config.h"

namespace fusemm::native::hopper {

/// The model's constants, fitted to an H100 over many shapes (docs/kernels.md). Times are in nanoseconds.
struct Machine {
  // Tensor cores, for one instruction: by its right rows, by the shared memory that it reads, and a promotion.
  double mma_per_row = 0.194;
  double mma_per_read_byte = 0.00594;
  double promotion_per_row = 0.0211;
  double scaling_per_row = 0.00577, fine_scaling_per_row = 0.223;  ///< More, with a scale for each granule or each row.
  // Decoding 4-bit weights, for one word in each thread of a warpgroup.
  double half_word = 12.2, half_word_per_token = 0.184;
  double fp8_word = 12.2, fp8_word_per_token = 0.101;
  // What one warpgroup cannot hide by itself, for each stage and for each of its instructions.
  double stage_latency = 39.3, mma_latency = 3.58, promotion_latency = 52.1;
  // Memory.
  double sm_bytes_per_ns = 232;
  double sm_weight_bytes_per_ns = 88.6;
  double load_latency = 816;
  double short_run_penalty = 0.128;     ///< Of reading weights 128 bytes at a time.
  double reread_penalty = 0.202;        ///< Of several clusters asking for the same weights at about the same time.
  double power_per_l2_byte = 5.89e-06;  ///< Traffic takes power, which a busy card then lacks for its clock.
  double power_per_reread_byte = 4.51e-05;
  // Ends of a tile, and of the kernel.
  double staged_per_byte = 0.0138, scattered_per_element = 0.0367, tile_overhead = 147;
  double exchange_per_element = 0.349, cluster_overhead = 460, per_split = 200;
  double launch = 458, cold_start = 1210, shared_start = 120, crowding = 714;
  /// The memory idles between two kernels, unless the second has about this much to preload.
  double memory_pause = 233, bridging_bytes = 2.7e+07;
  /// Limits that are close add up somewhat: they combine as norms of these orders, within an SM and over the card.
  double softness = 3.54, outer_softness = 3.59;
};

/// The bytes that the order of tiles has the card's memory deliver more than once.
double reread_bytes(const Problem& problem, const Config& config, const Layout& layout);

/// The time of one launch in a chain of such launches. With groups, the mean over an even and a skewed load.
double estimate_us(const Problem& problem, const Config& config, const Layout& layout, const Machine& machine = {});

}  // namespace fusemm::native::hopper
