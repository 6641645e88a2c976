#include "backends/native/attention/cost.h"

#include <algorithm>
#include <cmath>

namespace fusemm::native::attention {

double estimate_us(const Task& task, const Config& config) {
  const plan::Target& target = task.target;
  // From an H100. A round is four dimensions of a row for each thread.
  constexpr double kStartUs = 2.5, kColdStartUs = 0.95, kSegmentUs = 0.6, kRoundUs = 0.13;
  constexpr double kMergeUs = 2.7, kMergeRoundUs = 0.61, kPartUs = 0.02, kClusterMergeUs = 0.1, kClusterWarpUs = 0.034;
  // For 16 keys by 128 dimensions: what one warp takes by itself, and what it takes of its SM.
  constexpr double kWarpUs = 0.31, kSmUs = 0.053, kOctetUs = 0.01, kWidening = 1.2;
  constexpr double kRereadShare = 0.5;  // Other tiles of rows find some of the keys in L2.
  const auto count = static_cast<double>(sequences(task, config));
  const auto tiles = static_cast<double>(row_tiles(task, config));
  const double keys = count * static_cast<double>(task.reach());
  const double memory_us =
      keys / tiles * (1 + kRereadShare * (tiles - 1)) * static_cast<double>(task.key_bytes()) / target.bytes_per_us;

  const double width = static_cast<double>(task.qk_size + task.v_size) / 256;
  const double units = keys / 16 / config.blocks * width * (ir::is_fp8(task.keys.dtype) ? kWidening : 1);
  const double rows = std::min<double>(config.rows, static_cast<double>(task.tokens * task.group));
  const double together = std::ceil(1.0 * config.blocks / target.sm_count);
  const double warp_us = units * kWarpUs / (config.loop == Loop::KeysOnM ? config.warps() : 1);
  const double sm_us = together * units *
                       (config.loop == Loop::KeysOnM ? kSmUs + config.rows / 8.0 * kOctetUs
                                                     : std::ceil(rows / 16) * (kSmUs + 2 * kOctetUs));

  const bool is_even = std::fmod(std::max<double>(count, config.blocks), std::min<double>(count, config.blocks)) == 0;
  const double segments = std::ceil(count / config.blocks) + (is_even ? 0 : 1);
  const double parts = std::ceil(config.blocks / count) + (is_even ? 0 : 1);
  const double rounds = std::ceil(rows * width * 32 / config.threads());
  const double busy_us = std::max(warp_us, sm_us) + segments * (kSegmentUs + rounds * kRoundUs);
  const double merge_us = config.cluster > 1 ? kClusterMergeUs + config.warps() * kClusterWarpUs
                          : parts == 1       ? 0
                                             : kMergeUs + rounds * (kMergeRoundUs + parts * kPartUs);
  const bool waits_beside = together == 1 && residents(task, config) > 1;
  // After a matmul that leaves some SMs empty, such blocks go there in pairs. That was seen to cost 10%,
  // but with many rows the other grids cost more.
  constexpr double kCrowding = 1.04;
  const bool has_few_rows = task.tokens * task.group <= 16;
  const double crowding = waits_beside && has_few_rows && 2 * config.blocks > target.sm_count ? kCrowding : 1;
  return kStartUs + (waits_beside ? 0 : kColdStartUs) +
         crowding * std::pow(std::pow(memory_us, 4) + std::pow(busy_us, 4), 0.25) + merge_us;
}

}  // namespace fusemm::native::attention
