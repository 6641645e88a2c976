#include <algorithm>

#include "backends/native/gemm/sm90/cost.h"
#include "backends/native/gemm/sm90/family.h"

namespace fusemm::native::sm90 {
namespace {

constexpr int kMostRasterGroup = 32;

/// The widths that are worth rating. Each is the least that needs no further tile of tokens.
std::vector<int> widths_of(const Problem& problem, const Variant& variant) {
  constexpr int kMostWidths = 2, kEndsInTokens = 24;
  if (!variant.is_elastic()) return {variant.mma_n};
  const int step = elastic_step(problem);
  const auto tiles = [&](int width) { return ceil_div(problem.m, width); };
  std::vector<int> widths;
  for (int width = variant.least_n; width <= variant.most_n; width += step) {
    if (widths.empty() || tiles(width) < tiles(widths.back())) widths.push_back(width);
  }
  const int widest = widths.back();  // Stream-K needs no help with its waves.
  const int64_t strips = problem.batch * ceil_div(problem.n * problem.part_count(), variant.weight_rows());
  std::ranges::stable_sort(widths, {}, [&](int width) {
    return ceil_div(tiles(width) * strips, problem.target.sm_count) * (width + kEndsInTokens);
  });
  widths.resize(std::min<std::size_t>(widths.size(), kMostWidths));
  if (std::ranges::count(widths, widest) == 0) widths.push_back(widest);
  // A pair of blocks that shares its weights needs an even count of tiles.
  for (std::size_t i = 0, count = widths.size(); i < count; ++i) {
    const auto even = static_cast<int>(round_up(ceil_div(problem.m, round_up(tiles(widths[i]), 2)), step));
    if (even >= variant.least_n && std::ranges::count(widths, even) == 0) widths.push_back(even);
  }
  return widths;
}

/// The raster group that rereads least; among equals, the one whose waves are closest to square.
int best_raster_group(const Problem& problem, Config config, const Layout& layout) {
  if (reread_bytes(problem, config, layout) == 0) return config.raster_group;
  return std::ranges::min({16, 8, 32, 4, 2}, {}, [&](int raster_group) {
    config.raster_group = raster_group;
    return reread_bytes(problem, config, layout);
  });
}

/// The parts of K that every M has in batch-invariant mode: as many as leave few tokens one block on each SM.
int invariant_split(const Problem& problem) {
  if (problem.expert_rows) return 1;
  const int64_t strips = ceil_div(problem.n, std::max(problem.reach(), 64));
  const int64_t most = std::min({problem.target.sm_count / strips, problem.k / kInvariantUnitK, int64_t{4}});
  return static_cast<int>(std::max<int64_t>(most, 1));
}

std::vector<Config> configs_of(const Problem& problem, const Variant& variant) {
  const int64_t token_tiles = ceil_div(problem.m, variant.tokens());
  const int64_t weight_tiles = ceil_div(problem.n * problem.part_count(), variant.weight_rows());
  const auto cluster = [&](int along_tokens, int along_weights) {
    return variant.transposed ? Config{variant, along_weights, along_tokens}
                              : Config{variant, along_tokens, along_weights};
  };
  if (problem.batch_invariant && invariant_split(problem) > 1) return {{variant, 1, 1, invariant_split(problem)}};
  std::vector<Config> configs{{variant}};
  // By chance, every other routed expert would leave one block of such a pair without a tile.
  const bool is_routed = problem.expert_rows && problem.expert_rows->is_routed;
  if (token_tiles > 1 && problem.narrow() == nullptr && !is_routed) configs.push_back(cluster(2, 1));
  if (variant.kind == Kind::Tiled) {
    if (weight_tiles > 1) configs.push_back(cluster(1, 2));
    return configs;
  }
  if (problem.batch_invariant) return configs;
  for (const int split : {2, 3, 4, 6, 8}) {
    const int64_t blocks =
        (problem.expert_rows ? std::min(problem.batch, problem.m) : problem.batch * token_tiles) * weight_tiles * split;
    if (blocks <= int64_t{3} * problem.target.sm_count) configs.push_back({variant, 1, 1, split});
  }
  return configs;
}

Option rated(const Problem& problem, const Config& config, Layout layout) {
  if (config.stream_k) layout.last_wave = last_wave(problem, config, layout);
  const device::StreamK& plan = layout.last_wave.plan;
  const int64_t slots = int64_t{plan.helpers + plan.shared_tiles} * config.cluster_size();
  return {config, layout, estimate_us(problem, config, layout), slots * config.partial_sum_bytes(), slots * 4};
}

std::optional<Option> option_of(const Problem& problem, const Config& config) {
  const std::optional<Layout> layout = lay_out(problem, config);
  return layout ? std::optional(rated(problem, config, *layout)) : std::nullopt;
}

void add_options(const Problem& problem, const Variant& variant, std::vector<Option>& options) {
  for (Config config : configs_of(problem, variant)) {
    const std::optional<Layout> layout = lay_out(problem, config);
    if (!layout) continue;
    if (config.kind == Kind::Tiled) config.raster_group = best_raster_group(problem, config, *layout);
    config.stream_k = config.has_stream_k;
    const Option option = rated(problem, config, *layout);
    // A fixed tile has a second kernel without stream-K. An elastic one compiles slowly, so it serves for both.
    const bool is_optional = config.stream_k && config.is_elastic();
    if (!is_optional || option.layout.last_wave.plan.helpers > 0) options.push_back(option);
    config.stream_k = false;
    if (is_optional) options.push_back(rated(problem, config, *layout));
  }
}

}  // namespace

std::vector<Option> options_of(const Problem& problem, const Variant& variant) {
  std::vector<Option> options;
  for (const int width : widths_of(problem, variant)) add_options(problem, variant.with_n(width), options);
  return options;
}

std::vector<Option> neighbours_of(const Problem& problem, const Option& option) {
  std::vector<Config> configs;
  for (const int raster_group : {1, 4, 8, 16, kMostRasterGroup}) {
    if (option.config.kind != Kind::Tiled || option.layout.token_clusters == 1 ||
        raster_group == option.config.raster_group)
      continue;
    configs.emplace_back(option.config).raster_group = raster_group;
  }
  for (int stages = option.layout.stages * 3 / 4; stages >= 3; stages = stages * 2 / 3) {
    configs.emplace_back(option.config).most_stages = stages;
  }
  std::vector<Option> neighbours;
  for (const Config& config : configs) {
    if (const std::optional<Option> neighbour = option_of(problem, config)) neighbours.push_back(*neighbour);
  }
  return neighbours;
}

std::optional<Option> option_named(const Problem& problem, std::string_view name) {
  for (Variant variant : variants_of(problem)) {
    if (variant.is_elastic()) {
      read_option(name, "tiled ", variant.mma_n);
      if (!variant.has_width(variant.mma_n) || variant.mma_n % elastic_step(problem) != 0) continue;
    }
    std::vector<Option> options;
    add_options(problem, variant, options);
    for (Option listed : options) {
      Config& config = listed.config;
      read_option(name, "swizzle=", config.raster_group);
      if (config.is_elastic()) config.stream_k = config.has_stream_k && name.find("stream-k") != std::string_view::npos;
      read_option(name, "stages=", config.most_stages);
      if (config.raster_group < 1 || config.raster_group > kMostRasterGroup) return std::nullopt;
      if (config.most_stages < 1 || config.most_stages > device::kMostStages) return std::nullopt;
      const std::optional<Option> option = option_of(problem, config);
      if (option && name_of(option->config, option->layout).starts_with(name)) return option;
    }
  }
  return std::nullopt;
}

}  // namespace fusemm::native::sm90
