#include "backends/native/attention/config.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "kernels/attention/problem.cuh"
#include "support/text.h"

namespace fusemm::native::attention {
namespace {

constexpr int64_t kReservedSharedBytes = 1024;  // The system's, in every block.
constexpr int kMostStages = 8;

/// More would not leave their queries and sums room in a warp's registers.
int rows_beside_keys(const plan::Attention& attention) {
  const auto rows = static_cast<int64_t>(std::bit_ceil<std::uint64_t>(attention.tokens * attention.group));
  return static_cast<int>(std::clamp<int64_t>(rows, 8, attention.head_size == 64 ? 32 : 16));
}

int64_t room_for(int residents, const plan::Target& target) {
  return (target.shared_bytes + kReservedSharedBytes) / residents - kReservedSharedBytes;
}

bool fits_twice(const plan::Attention& attention, const Config& config, const plan::Target& target) {
  return residents_by_registers(attention, config) == 2 && shared_bytes(attention, config) <= room_for(2, target);
}

/// A grid that is a multiple of the sequences gives no block parts of two, if their lengths are equal.
std::set<int> grids_for(const plan::Attention& attention, const Config& config, const plan::Target& target) {
  const int64_t count = sequences(attention, config);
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

int64_t shared_bytes(const plan::Attention& attention, const Config& config) {
  return std::max(key_bytes(attention) * config.keys() * config.stages,
                  tile_bytes(attention, config) * (config.keys_on_m ? config.m / 16 : 1));
}

int residents_by_registers(const plan::Attention& attention, const Config& config) {
  const bool is_light = config.keys_on_m && config.rows() == 8 && attention.head_size <= 128;
  return config.m == 64 || is_light ? 2 : 1;
}

std::vector<Config> configurations(const plan::Attention& attention, const plan::Target& target) {
  std::vector<Config> configs;
  for (const bool keys_on_m : {true, false}) {
    for (const int m : {64, 128}) {
      Config config{keys_on_m, m, keys_on_m ? rows_beside_keys(attention) : attention.head_size == 256 ? 32 : 64};
      const auto stages_beside = [&](int residents) {
        return static_cast<int>(
            std::min<int64_t>(kMostStages, room_for(residents, target) / (key_bytes(attention) * config.keys())));
      };
      for (const int stages : std::set{stages_beside(2), stages_beside(1)}) {
        config.stages = stages;
        if (stages < 2 || shared_bytes(attention, config) > target.shared_bytes) continue;
        for (const int blocks : grids_for(attention, config, target)) configs.emplace_back(config).blocks = blocks;
      }
    }
  }
  return configs;
}

double estimate_us(const plan::Attention& attention, const Config& config, const plan::Target& target) {
  constexpr double kStartUs = 2, kColdStartUs = 1, kSegmentUs = 1.5, kMergeUs = 1.2, kBatchUs = 0.6;
  // For 16 keys by 128 dimensions: what one warp takes by itself, and what it takes of its SM.
  constexpr double kWarpUs = 0.25, kWideningUs = 0.1, kSmUs = 0.03, kOctetUs = 0.015;
  const auto count = static_cast<double>(sequences(attention, config));
  const auto keys = static_cast<double>(attention.reach());
  const double together = std::ceil(1.0 * config.blocks / target.sm_count);
  const double memory_us = count * keys * static_cast<double>(key_bytes(attention)) / target.bytes_per_us;

  const double units = count * keys / 16 / config.blocks * static_cast<double>(attention.head_size) / 128;
  const double widening = bits_of(attention.keys.dtype) == 8 ? 1 : 0;
  const double rows = std::min<double>(config.rows(), static_cast<double>(attention.tokens * attention.group));
  const double octets = config.keys_on_m ? config.rows() / 8 : 2;
  const double readers = config.keys_on_m ? 1 : std::ceil(rows / 16);
  const double warp_us = config.keys_on_m
                             ? units / (config.m / 16) * (kWarpUs + widening * kWideningUs + octets * 4 * kOctetUs)
                             : units * (kWarpUs + widening * kWideningUs) / 2;
  const double sm_us = together * units * readers * (kSmUs * (1 + widening) + octets * kOctetUs);

  const bool is_aligned =
      std::fmod(std::max<double>(count, config.blocks), std::min<double>(count, config.blocks)) == 0;
  const double segments = std::ceil(count / config.blocks) + (is_aligned ? 0 : 1);
  const double parts = std::ceil(config.blocks / count) + (is_aligned ? 0 : 1);
  const double rounds = std::ceil(rows * static_cast<double>(attention.head_size) / 4 / config.threads());
  const double merge_us = parts == 1 ? 0 : kMergeUs + rounds * std::ceil(parts / 16) * kBatchUs;
  const double busy_us = std::max(warp_us, sm_us) + segments * kSegmentUs;
  const bool waits_beside = together == 1 && fits_twice(attention, config, target);
  return kStartUs + (waits_beside ? 0 : kColdStartUs) + std::pow(std::pow(memory_us, 4) + std::pow(busy_us, 4), 0.25) +
         merge_us;
}

std::string name_of(const Config& config) {
  return format("attention {}={} {}={} stages={} blocks={}", config.keys_on_m ? "keys" : "queries", config.m,
                config.keys_on_m ? "rows" : "keys", config.other, config.stages, config.blocks);
}

}  // namespace fusemm::native::attention
