#pragma once

#include "backends/native/hopper/config.h"

namespace fusemm::native::hopper {

/// The model's constants, fitted to an H100 over many shapes (docs/kernels.md). Times are in nanoseconds.
struct Machine {
  // Tensor cores, for one instruction: by its right rows, by the shared memory that it reads, and a promotion.
  double mma_per_row = 0.17;
  double mma_per_read_byte = 0.00578;
  double promotion_per_row = 0.0173;
  double scaling_per_row = 0.0176, fine_scaling_per_row = 0.305;  ///< More, with a scale for each granule or each row.
  // Decoding 4-bit weights, for one word in each thread of a warpgroup.
  double half_word = 12.2, half_word_per_token = 0.185;
  double fp8_word = 11.7, fp8_word_per_token = 0.109;
  // What one warpgroup cannot hide by itself, for each stage and for each of its instructions.
  double stage_latency = 35.1, mma_latency = 3.97, promotion_latency = 24.3;
  // Memory.
  double sm_bytes_per_ns = 343;
  double sm_weight_bytes_per_ns = 83.9;
  double load_latency = 871;
  double short_run_penalty = 0.118;     ///< Of reading weights 128 bytes at a time.
  double reread_penalty = 0.244;        ///< Of several clusters asking for the same weights at about the same time.
  double power_per_l2_byte = 1.09e-05;  ///< Traffic takes power, which a busy card then lacks for its clock.
  double power_per_reread_byte = 9.4e-05;
  // Ends of a tile, and of the kernel.
  double staged_per_byte = 0.0162, scattered_per_element = 0.0569, per_slice = 28.4, tile_overhead = 319;
  double exchange_per_element = 0.352, cluster_overhead = 410, per_split = 205;
  double launch = 489, cold_start = 1110, shared_start = 87.3, crowding = 678;
  /// The memory idles between two kernels, unless the second has about this much to preload.
  double memory_pause = 105, bridging_bytes = 5.91e+07;
  /// Limits that are close add up somewhat: they combine as norms of these orders, within an SM and over the card.
  double softness = 3.71, outer_softness = 3.67;
};

/// The bytes that the order of tiles has the card's memory deliver more than once.
double reread_bytes(const Problem& problem, const Config& config, const Layout& layout);

/// The time of one launch in a chain of such launches. With groups, the mean over an even and a skewed load.
double estimate_us(const Problem& problem, const Config& config, const Layout& layout, const Machine& machine = {});

}  // namespace fusemm::native::hopper
