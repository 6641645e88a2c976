#pragma once

#include "backends/native/hopper/config.h"

namespace fusemm::native::hopper {

/// The model's constants, fitted to an H100 over many shapes (docs/kernels.md). Times are in nanoseconds.
struct Machine {
  // Tensor cores, for one instruction: by its right rows, by the shared memory that it reads, and a promotion.
  double mma_per_row = 0.27;
  double mma_per_read_byte = 0.0042;
  double promotion_per_row = 0.03;
  double scaling_per_row = 0.005, fine_scaling_per_row = 0.03;  ///< More, with a scale for each granule or each row.
  // Decoding 4-bit weights, for one word in each thread of a warpgroup.
  double half_word = 10, half_word_per_token = 0.2;
  double fp8_word = 10, fp8_word_per_token = 0.16;
  // What one warpgroup cannot hide by itself, for each stage and for each of its instructions.
  double stage_latency = 60, mma_latency = 4, promotion_latency = 60;
  // Memory.
  double sm_bytes_per_ns = 75;
  double sm_weight_bytes_per_ns = 45;
  double l2_bytes_per_ns = 6500;
  double load_latency = 900;
  double short_run_penalty = 0.03;  ///< Of reading weights 128 bytes at a time.
  double reread_penalty = 0.15;     ///< Of several clusters asking for the same weights at about the same time.
  double power_per_l2_byte = 2e-5;  ///< Traffic takes power, which a busy card then lacks for its clock.
  double power_per_reread_byte = 2.7e-5;
  // Ends of a tile, and of the kernel.
  double staged_per_byte = 0.012, scattered_per_element = 0.01, tile_overhead = 100;
  double exchange_per_element = 0.1, cluster_overhead = 300, per_split = 100;
  double launch = 2000, cold_start = 1200, memory_pause = 300, cold_memory_pause = 900, crowding = 500;
  double softness = 6;  ///< Limits that are close add up somewhat: they combine as a norm of this order.
};

/// The bytes that the order of tiles has the card's memory deliver more than once.
double reread_bytes(const Problem& problem, const Config& config, const Layout& layout);

/// The time of one launch in a chain of such launches. With groups, the mean over an even and a skewed load.
double estimate_us(const Problem& problem, const Config& config, const Layout& layout, const Machine& machine = {});

}  // namespace fusemm::native::hopper
