#include "backends/native/attention/config.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "kernels/attention/problem.cuh"
#include "support/text.h"

namespace fusemm::native::attention {
namespace {

constexpr int kMostStages = 8;

/// More would not leave their queries and accumulators room in a warp's registers.
int rows_beside_keys(const plan::Attention& attention) {
  const auto rows = static_cast<int64_t>(std::bit_ceil<std::uint64_t>(attention.tokens * attention.group));
  return static_cast<int>(std::clamp<int64_t>(rows, 8, attention.head_size == 64 ? 32 : 16));
}

bool fits_twice(const plan::Attention& attention, const Config& config, const plan::Target& target) {
  return blocks_per_sm_by_registers(attention, config) == 2 &&
         shared_bytes(attention, config) <= target.shared_bytes_for(2);
}

/// 1, and the two largest that take at most half of the SMs: in a fuller GPU, clusters crowd some SMs and leave others
/// idle. Several requests may differ in length, and need shares that do.
std::vector<int> clusters_for(const plan::Attention& attention, const Config& config, const plan::Target& target) {
  constexpr int kMostGroupsOfSms = 8;  // A cluster lies within one.
  std::vector<int> sizes{1};
  if (!target.is_hopper() || attention.requests != 1) return sizes;
  const int64_t most = target.sm_count / std::max<int64_t>(2 * sequences(attention, config), kMostGroupsOfSms);
  for (int size = 16; size > 1 && sizes.size() < 3; size /= 2) {
    if (size <= most) sizes.push_back(size);
  }
  return sizes;
}

/// A grid that is a multiple of the sequences gives no block parts of two, if their lengths are equal.
std::set<int> grids_for(const plan::Attention& attention, const Config& config, const plan::Target& target) {
  const int64_t count = sequences(attention, config);
  if (config.cluster > 1) return {static_cast<int>(count * config.cluster)};
  std::set<int> grids;
  for (const int places : {target.sm_count, (fits_twice(attention, config, target) ? 2 : 1) * target.sm_count}) {
    grids.insert(places);
    const int64_t even = count > places ? ceil_div(count, ceil_div(count, places)) : places / count * count;
    if (places == target.sm_count || 10 * even >= 9 * places) grids.insert(static_cast<int>(even));
    for (int64_t parts = places / count / 2; parts >= 2 && places == target.sm_count; parts /= 2) {
      grids.insert(static_cast<int>(count * parts));
    }
  }
  return grids;
}

void add_rings_and_grids(const plan::Attention& attention, Config config, const plan::Target& target,
                         std::vector<Config>& configs) {
  const auto stages_beside = [&](int blocks_per_sm) {
    const int64_t room = target.shared_bytes_for(blocks_per_sm) - inbox_bytes(attention, config);
    return static_cast<int>(std::min<int64_t>(kMostStages, room / (key_bytes(attention) * config.keys())));
  };
  for (const int stages : std::set{stages_beside(2), stages_beside(1)}) {
    config.stages = stages;
    if (stages < 2 || shared_bytes(attention, config) > target.shared_bytes) continue;
    for (const int blocks : grids_for(attention, config, target)) configs.emplace_back(config).blocks = blocks;
  }
}

}  // namespace

int64_t row_tiles(const plan::Attention& attention, const Config& config) {
  return ceil_div(attention.tokens * attention.group, config.rows());
}

int64_t sequences(const plan::Attention& attention, const Config& config) {
  return attention.requests * attention.kv_heads * row_tiles(attention, config);
}

int64_t key_bytes(const plan::Attention& attention) {
  return ir::bytes_of(attention.keys.dtype, 2 * attention.head_size);
}

int64_t tile_bytes(const plan::Attention& attention, const Config& config) {
  return 4 * (attention.head_size + device::attention::kRecordExtra) * config.rows();
}

int64_t inbox_bytes(const plan::Attention& attention, const Config& config) {
  constexpr int64_t kLineBytes = 128;  // One more holds the barrier.
  if (config.cluster == 1) return 0;
  const int64_t records = tile_bytes(attention, config) * ceil_div(config.cluster, config.rows());
  return (ceil_div(records, kLineBytes) + 1) * kLineBytes;
}

int64_t shared_bytes(const plan::Attention& attention, const Config& config) {
  return inbox_bytes(attention, config) +
         std::max(key_bytes(attention) * config.keys() * config.stages,
                  tile_bytes(attention, config) * (config.keys_on_m ? config.warps() : 1));
}

int blocks_per_sm_by_registers(const plan::Attention& attention, const Config& config) {
  const bool is_light = config.keys_on_m && config.rows() == 8 && attention.head_size <= 128;
  return config.m == 64 || is_light ? 2 : 1;
}

std::vector<Config> configurations(const plan::Attention& attention, const plan::Target& target) {
  std::vector<Config> configs;
  for (const bool keys_on_m : {true, false}) {
    for (const int m : {64, 128}) {
      Config config{keys_on_m, m, keys_on_m ? rows_beside_keys(attention) : attention.head_size == 256 ? 32 : 64};
      for (const int cluster : clusters_for(attention, config, target)) {
        config.cluster = cluster;
        add_rings_and_grids(attention, config, target, configs);
      }
    }
  }
  return configs;
}

double estimate_us(const plan::Attention& attention, const Config& config, const plan::Target& target) {
  // From an H100. A round is four dimensions of a row for each thread.
  constexpr double kStartUs = 2.5, kColdStartUs = 0.95, kSegmentUs = 0.6, kRoundUs = 0.13;
  constexpr double kMergeUs = 2.7, kMergeRoundUs = 0.61, kPartUs = 0.02, kClusterMergeUs = 0.1, kClusterWarpUs = 0.034;
  // For 16 keys by 128 dimensions: what one warp takes by itself, and what it takes of its SM.
  constexpr double kWarpUs = 0.31, kSmUs = 0.053, kOctetUs = 0.01, kWidening = 1.2;
  constexpr double kRereadShare = 0.5;  // Other tiles of rows find some of the keys in L2.
  const auto count = static_cast<double>(sequences(attention, config));
  const auto tiles = static_cast<double>(row_tiles(attention, config));
  const double keys = count * static_cast<double>(attention.reach());
  const double memory_us =
      keys / tiles * (1 + kRereadShare * (tiles - 1)) * static_cast<double>(key_bytes(attention)) / target.bytes_per_us;

  const double width = static_cast<double>(attention.head_size) / 128;
  const double units = keys / 16 / config.blocks * width * (ir::is_fp8(attention.keys.dtype) ? kWidening : 1);
  const double rows = std::min<double>(config.rows(), static_cast<double>(attention.tokens * attention.group));
  const double together = std::ceil(1.0 * config.blocks / target.sm_count);
  const double warp_us = units * kWarpUs / (config.keys_on_m ? config.warps() : 1);
  const double sm_us =
      together * units *
      (config.keys_on_m ? kSmUs + config.rows() / 8.0 * kOctetUs : std::ceil(rows / 16) * (kSmUs + 2 * kOctetUs));

  const bool is_even = std::fmod(std::max<double>(count, config.blocks), std::min<double>(count, config.blocks)) == 0;
  const double segments = std::ceil(count / config.blocks) + (is_even ? 0 : 1);
  const double parts = std::ceil(config.blocks / count) + (is_even ? 0 : 1);
  const double rounds = std::ceil(rows * width * 32 / config.threads());
  const double busy_us = std::max(warp_us, sm_us) + segments * (kSegmentUs + rounds * kRoundUs);
  const double merge_us = config.cluster > 1 ? kClusterMergeUs + config.warps() * kClusterWarpUs
                          : parts == 1       ? 0
                                             : kMergeUs + rounds * (kMergeRoundUs + parts * kPartUs);
  const bool waits_beside = together == 1 && fits_twice(attention, config, target);
  // After a matmul that leaves some SMs empty, such blocks go there in pairs. That was seen to cost 10%,
  // but with many rows the other grids cost more.
  constexpr double kCrowding = 1.04;
  const bool has_few_rows = attention.tokens * attention.group <= 16;
  const double crowding = waits_beside && has_few_rows && 2 * config.blocks > target.sm_count ? kCrowding : 1;
  return kStartUs + (waits_beside ? 0 : kColdStartUs) +
         crowding * std::pow(std::pow(memory_us, 4) + std::pow(busy_us, 4), 0.25) + merge_us;
}

std::string name_of(const Config& config) {
  return format("attention {}{}={} {}={} stages={} blocks={}",
                config.cluster > 1 ? format("cluster={} ", config.cluster) : "", config.keys_on_m ? "keys" : "queries",
                config.m, config.keys_on_m ? "rows" : "keys", config.other, config.stages, config.blocks);
}

}  // namespace fusemm::native::attention
