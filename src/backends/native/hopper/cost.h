#pragma once

#include <span>

#include "backends/native/hopper/config.h"

namespace fusemm::native::hopper {

/// The model's constants, fitted to an H100 over many shapes (docs/kernels.md). Times are in nanoseconds.
struct Machine {
  // Tensor cores, for one instruction: by its right rows, by the shared memory that it reads, and a promotion.
  double mma_per_row = 0.221;
  double mma_per_read_byte = 0.00577;
  double promotion_per_row = 0.0307;
  double scaling_per_row = 0.0137, fine_scaling_per_row = 0.242;  ///< More, with a scale for each granule or each row.
  // Decoding 4-bit weights, for one word in each thread of a warpgroup.
  double half_word = 15.5, half_word_per_token = 0.143;
  double fp8_word = 14.5, fp8_word_per_token = 0.0836;
  // What one warpgroup cannot hide by itself, for each stage and for each of its instructions.
  double stage_latency = 40.3, mma_latency = 5.33, promotion_latency = 11.1;
  // Memory.
  double sm_bytes_per_ns = 168;
  double load_latency = 731, miss_latency = 314;  ///< From L2, and more from the card's memory.
  double short_run_penalty = 0.0131;              ///< Of reading weights 128 bytes at a time.
  double reread_penalty = 0.25;         ///< Of several clusters asking for the same weights at about the same time.
  double starving_bytes = 3.34e+05;     ///< With only so much asked for at a time, the memory has half its speed.
  double power_per_l2_byte = 1.58e-05;  ///< Traffic takes power, which a busy card then lacks for its clock.
  double power_per_reread_byte = 8.63e-05;
  /// The memory waits for these shares of each tile's end, and of the last tile's multiplying.
  double stalled_share = 0.262, tail_share = 0.197;
  // Ends of a tile, and of the kernel.
  double staged_per_byte = 0.0223, scattered_per_element = 0.0575, per_slice = 40.1, tile_overhead = 377;
  double exchange_per_element = 0.257, per_split = 229;
  double tiled_cluster = 696, streamed_cluster = 368, tiled_cold_start = 654, streamed_cold_start = 2050;
  double launch = 502, shared_start = 109, crowding = 772;
  /// The memory idles between two kernels, unless the second has about this much to preload.
  double memory_pause = 1270, bridging_bytes = 9.04e+06;
  double preload_share = 0.143;  ///< Of the time of those loads, for which they hold up the kernel before.
  /// Limits that are close add up somewhat: they combine as norms of these orders, within an SM and over the card.
  double softness = 5.34, outer_softness = 7.97;
};

/// `batch` products of `m` tokens each. A load is a list of these.
struct Share {
  double batch, m;
};

/// The bytes that the order of tiles has the card's memory deliver more than once.
double reread_bytes(const Problem& problem, const Config& config, const Layout& layout);

/// The time of one launch in a chain of such launches.
double estimate_us(const Problem& problem, const Config& config, const Layout& layout, std::span<const Share> load,
                   const Machine& machine = {});
/// With groups, whose load is unknown, the mean over an even and a skewed one.
double estimate_us(const Problem& problem, const Config& config, const Layout& layout);

}  // namespace fusemm::native::hopper
