#include "backends/native/attention/search.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <set>

#include "backends/native/attention/cost.h"
#include "support/text.h"

namespace fusemm::native::attention {
namespace {

constexpr int kMostStages = 8;
constexpr int64_t kWidest = 256, kSlabSize = 64;

/// The halves of registers that a row's query and its sums take.
int64_t halves_per_row(const Task& task) { return task.qk_size + 2 * task.v_size; }

std::vector<Config> mma_sync_tiles(const Task& task) {
  const int64_t halves = halves_per_row(task);
  const int64_t most_rows = halves <= 192 ? 32 : halves <= 768 ? 16 : 8;
  const auto rows = static_cast<int>(
      std::clamp<int64_t>(static_cast<int64_t>(std::bit_ceil<std::uint64_t>(task.rows())), 8, most_rows));
  std::vector<Config> tiles;
  for (const int m : {64, 128}) tiles.push_back({Loop::KeysOnM, m, rows, m});
  for (const int m : {64, 128}) {
    if (most_rows >= 16) tiles.push_back({Loop::QueriesOnM, m, m, halves <= 448 ? 64 : 32});
  }
  return tiles;
}

/// For the loops with TMA, or nothing if the values cannot be cut so. A part starts a slab.
std::optional<int> value_parts(const Task& task) {
  if (task.v_size <= kWidest) return 1;
  return task.v_size % (2 * kSlabSize) == 0 ? std::optional(2) : std::nullopt;
}

/// The scores of 128 keys need the room that wide values take, and 32 are only for want of shared memory.
std::vector<int> step_sizes(const Task& task) {
  std::vector<int> sizes{64};
  if (task.elements_per_key() > kWidest) sizes.insert(sizes.begin(), 32);
  if (task.v_size <= 128) sizes.push_back(128);
  return sizes;
}

std::vector<Config> wgmma_tiles(const Task& task) {
  const std::optional<int> parts = value_parts(task);
  if (!task.target.is_hopper() || !parts) return {};
  const auto rows = static_cast<int>(std::min<int64_t>(ceil_div(task.rows(), 16) * 16, 64));
  std::vector<Config> tiles;
  for (const int keys : step_sizes(task)) {
    tiles.push_back({Loop::Wgmma, 64, rows, keys, *parts});
    if (parts == 1 && task.rows() > 64) tiles.push_back({Loop::Wgmma, 128, 128, keys});
  }
  return tiles;
}

std::vector<Config> tcgen05_tiles(const Task& task) {
  const std::optional<int> parts = value_parts(task);
  if (!parts) return {};
  std::vector<Config> tiles;
  for (const int keys : step_sizes(task)) {
    tiles.push_back({Loop::Tcgen05, 64, 64, keys, *parts});
    if (parts == 1) tiles.push_back({Loop::Tcgen05, 128, 128, keys});
  }
  return tiles;
}

/// 1, and the two largest that take at most half of the SMs: in a fuller GPU, clusters crowd some SMs and leave others
/// idle. Several requests may differ in length, and need shares that do.
std::vector<int> clusters_for(const Task& task, const Config& config) {
  constexpr int kMostGroupsOfSms = 8;  // A cluster lies within one.
  std::vector<int> sizes{1};
  if (!task.target.is_hopper() || task.requests != 1) return sizes;
  const int64_t most = task.target.sm_count / std::max<int64_t>(2 * sequences(task, config), kMostGroupsOfSms);
  for (int size = 16; size > 1 && sizes.size() < 3; size /= 2) {
    if (size <= most) sizes.push_back(size);
  }
  return sizes;
}

/// A grid that is a multiple of the sequences gives no block parts of two, if their lengths are equal.
std::set<int> grids_for(const Task& task, const Config& config) {
  const int64_t count = sequences(task, config);
  const int sms = task.target.sm_count;
  if (config.cluster > 1) return {static_cast<int>(count * config.cluster)};
  std::set<int> grids;
  for (const int places : {sms, residents(task, config) * sms}) {
    grids.insert(places);
    const int64_t even = count > places ? ceil_div(count, ceil_div(count, places)) : places / count * count;
    if (places == sms || 10 * even >= 9 * places) grids.insert(static_cast<int>(even));
    for (int64_t parts = places / count / 2; parts >= 2 && places == sms; parts /= 2) {
      grids.insert(static_cast<int>(count * parts));
    }
  }
  return grids;
}

/// For each number of blocks in an SM, the most stages that fit. And two: DRAM is a little quicker with short queues.
std::set<int> stages_for(const Task& task, Config config, int fewest) {
  std::set<int> counts;
  for (const int blocks : {1, 2}) {
    config.stages = kMostStages;
    while (config.stages >= fewest && shared_bytes(task, config) > task.target.shared_bytes_for(blocks))
      --config.stages;
    if (config.stages >= fewest) counts.insert(config.stages);
  }
  if (!counts.empty() && *counts.begin() > 2) counts.insert(2);
  return counts;
}

void add_variants(const Task& task, Config config, int fewest_stages, std::vector<Config>& configs) {
  for (const int cluster : clusters_for(task, config)) {
    config.cluster = cluster;
    for (const int stages : stages_for(task, config, fewest_stages)) {
      config.stages = stages;
      for (const int blocks : grids_for(task, config)) configs.emplace_back(config).blocks = blocks;
    }
  }
}

std::vector<Config> all_variants(const Task& task) {
  std::vector<Config> configs;
  if (task.wants_tcgen05) {
    for (const Config& tile : tcgen05_tiles(task)) add_variants(task, tile, 2, configs);
    return configs;
  }
  for (const Config& tile : mma_sync_tiles(task)) add_variants(task, tile, 2, configs);
  // Where shared memory is small for such heads, fewer warps do with less.
  if (configs.empty()) add_variants(task, {Loop::KeysOnM, 32, 8, 32}, 1, configs);
  for (const Config& tile : wgmma_tiles(task)) add_variants(task, tile, 2, configs);
  return configs;
}

/// The tile decides the arithmetic, so tiles are ranked on a batch and a cache that are always the same.
std::vector<Config> tiles_for_any_batch(Task task) {
  task.requests = 16;
  task.page_size = 64;
  task.pages_per_request = 32;
  task.code.row_bytes = 16;
  std::vector<Config> variants = all_variants(task), tiles;
  std::ranges::stable_sort(variants, {}, [&](const Config& config) { return estimate_us(task, config); });
  for (Config config : variants) {
    config.stages = std::min(config.stages, 2);
    config.blocks = 1;
    if (std::ranges::count(tiles, config) == 0) tiles.push_back(config);
  }
  // Pieces are short, so one block should load while another starts or ends.
  const Loop best = tiles.empty() ? Loop{} : tiles.front().loop;
  std::ranges::stable_partition(tiles,
                                [&](const Config& tile) { return tile.loop == best && residents(task, tile) > 1; });
  return tiles;
}

/// With the stages and the grid, which change no bit.
Config for_pieces(const Task& task, Config config) {
  constexpr int kEnoughStages = 4;
  const int together = residents(task, config);
  while (config.stages < kEnoughStages) {
    Config longer = config;
    ++longer.stages;
    if (shared_bytes(task, longer) > task.target.shared_bytes_for(together)) break;
    config = longer;
  }
  config.blocks = static_cast<int>(std::min(pieces_of(task, config).room, int64_t{together} * task.target.sm_count));
  return config;
}

}  // namespace

std::vector<Config> configurations(const Task& task) {
  if (!task.batch_invariant) return all_variants(task);
  std::vector<Config> configs;
  for (const Config& tile : tiles_for_any_batch(task)) {
    if (shared_bytes(task, tile) <= task.target.shared_bytes) configs.push_back(for_pieces(task, tile));
  }
  return configs;
}

std::string why_none_fits(const Task& task) {
  if (task.wants_tcgen05 && !value_parts(task))
    return format("the values' head size is {}, but above {} tcgen05 takes only multiples of {}", task.v_size, kWidest,
                  2 * kSlabSize);
  return "no tile fits in the GPU's shared memory";
}

std::optional<Config> configuration_named(const Task& task, std::string_view name) {
  int blocks = 0;
  const std::string_view digits = name.substr(name.rfind('=') + 1);
  std::from_chars(digits.begin(), digits.end(), blocks);
  if (blocks < 1 || blocks > 2 * task.target.sm_count) return std::nullopt;
  for (Config config : configurations(task)) {
    if (config.cluster == 1) config.blocks = blocks;
    for (config.stages = 2; config.stages <= kMostStages; ++config.stages) {
      if (name_of(config) == name && shared_bytes(task, config) <= task.target.shared_bytes) return config;
    }
  }
  return std::nullopt;
}

}  // namespace fusemm::native::attention
