#pragma once

#include "backends/native/hopper/config.h"

namespace fusemm::native::hopper {

/// The model's constants, fitted to an H100 over many shapes (docs/kernels.md). Times are in nanoseconds.
struct Machine {
  // Tensor cores, for one instruction: by its right rows, by the shared memory that it reads, and a promotion.
  double mma_per_row = 0.174;
  double mma_per_read_byte = 0.00596;
  double promotion_per_row = 0.0187;
  double scaling_per_row = 0.0162, fine_scaling_per_row = 0.297;  ///< More, with a scale for each granule or each row.
  // Decoding 4-bit weights, for one word in each thread of a warpgroup.
  double half_word = 12.3, half_word_per_token = 0.19;
  double fp8_word = 11.8, fp8_word_per_token = 0.112;
  // What one warpgroup cannot hide by itself, for each stage and for each of its instructions.
  double stage_latency = 34.1, mma_latency = 3.54, promotion_latency = 29.4;
  // Memory.
  double sm_bytes_per_ns = 299;
  double sm_weight_bytes_per_ns = 84.1;
  double load_latency = 874;
  double short_run_penalty = 0.127;     ///< Of reading weights 128 bytes at a time.
  double reread_penalty = 0.238;        ///< Of several clusters asking for the same weights at about the same time.
  double power_per_l2_byte = 9.33e-06;  ///< Traffic takes power, which a busy card then lacks for its clock.
  double power_per_reread_byte = 7.01e-05;
  // Ends of a tile, and of the kernel.
  double staged_per_byte = 0.016, scattered_per_element = 0.0498, tile_overhead = 263;
  double exchange_per_element = 0.344, cluster_overhead = 400, per_split = 199;
  double launch = 527, cold_start = 1130, shared_start = 99.5, crowding = 688;
  /// The memory idles between two kernels, unless the second has about this much to preload.
  double memory_pause = 135, bridging_bytes = 4.32e+07;
  /// Limits that are close add up somewhat: they combine as norms of these orders, within an SM and over the card.
  double softness = 3.77, outer_softness = 3.68;
};

/// The bytes that the order of tiles has the card's memory deliver more than once.
double reread_bytes(const Problem& problem, const Config& config, const Layout& layout);

/// The time of one launch in a chain of such launches. With groups, the mean over an even and a skewed load.
double estimate_us(const Problem& problem, const Config& config, const Layout& layout, const Machine& machine = {});

}  // namespace fusemm::native::hopper
