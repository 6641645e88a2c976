#include <algorithm>

#include "backends/native/gemm/sm90/cost.h"
#include "backends/native/gemm/sm90/family.h"

namespace fusemm::native::sm90 {
namespace {

constexpr int kMostRasterGroup = 32;

/// The widths of token tile that suit a bucket.
std::vector<int> token_tiles(const Problem& problem, int64_t bucket) {
  if (problem.expert_rows) {
    std::vector<int> tiles{8, 16, 32, 64};
    std::erase_if(tiles, [&](int tokens) { return tokens > bucket; });
    return tiles;
  }
  std::vector<int> tiles = bucket <= 64 ? std::vector{static_cast<int>(bucket)} : std::vector{64, 128};
  // An epilogue that leaves registers for no wider tile must be fused for every M alike.
  if (problem.batch_invariant && problem.reach() != 0 && bucket > 32) tiles.push_back(32);
  return tiles;
}

/// Four warpgroups leave each few registers, so they are only for an epilogue that needs their 256 columns.
std::vector<int> streamed_consumers(const Problem& problem, std::vector<int> usual) {
  return problem.reach() > 128 ? std::vector{problem.reach() / 64} : std::move(usual);
}

/// With the weights as A, a warpgroup has 64 rows of each part.
Variant transposed(const Problem& problem, Kind kind, int consumers, int tokens, int tile_k, int blocks_per_sm = 1) {
  return {kind, consumers, problem.part_count(), tokens, tile_k, blocks_per_sm, true};
}

/// Only B comes in many widths, so these fit the token counts that 64 does not divide, and fill their last wave.
std::vector<Variant> elastic_variants(const Problem& problem) {
  if (problem.expert_rows || problem.has_block_scales() || problem.tokens.mn_major) return {};
  const auto elastic = [&](int repeats, int least, int most) {
    return Variant{.repeats_m = repeats,
                   .mma_n = most,
                   .tile_k = kLineBytes / problem.token_bytes(),
                   .transposed = true,
                   .has_stream_k = !problem.batch_invariant,
                   .least_n = least,
                   .most_n = most};
  };
  // Partial sums take registers.
  if (problem.precise) return {elastic(1, 96, 200), elastic(2, 80, 128)};
  return {elastic(1, 96, 256), elastic(2, 80, 176)};
}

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

std::vector<Variant> dense_variants(const Problem& problem, int64_t bucket) {
  const int line = kLineBytes / problem.token_bytes();
  std::vector<Variant> variants;
  // Stages with more of K read longer runs of each weight row, which the memory likes.
  for (const int tokens : token_tiles(problem, bucket)) {
    for (const int blocks_per_sm : {1, 2}) {
      const int lines = (tokens <= 32 ? 4 : 2) / blocks_per_sm;
      for (const int consumers : streamed_consumers(problem, {1, 2})) {
        const int tile_k = std::max(1, lines / std::min(2, consumers * problem.part_count())) * line;
        variants.push_back(transposed(problem, Kind::Streamed, consumers, tokens, tile_k, blocks_per_sm));
      }
    }
  }
  for (const int consumers : {1, 2}) {
    for (int columns = 32; columns <= 256; columns += 16) {
      // Below 128 tokens, or with experts that have fewer, a second warpgroup would be idle.
      const bool single = (bucket <= 64 && (columns <= 64 || columns % 32 == 0)) || columns == 64 ||
                          ((problem.expert_rows || bucket <= 512) && columns % 128 == 0);
      if (consumers == 1 ? !single : bucket <= 64) continue;
      variants.push_back({Kind::Tiled, consumers, 1, columns, (consumers * 64 + columns <= 192 ? 2 : 1) * line});
    }
  }
  if (bucket >= 256) variants.push_back({Kind::Tiled, 2, 2, 128, line});
  const std::vector<Variant> elastic = bucket > 128 ? elastic_variants(problem) : std::vector<Variant>();
  for (const int tokens : {16, 32, 64, 128, 192, 256}) {
    if (tokens > std::max<int64_t>(bucket, 16) || (tokens < std::min<int64_t>(bucket, 64) && !problem.expert_rows))
      continue;
    const auto covers = [&](const Variant& each) {
      return each.repeats_m == problem.part_count() && each.has_width(tokens);
    };
    if (std::ranges::any_of(elastic, covers)) continue;
    variants.push_back(
        transposed(problem, Kind::Tiled, 2, tokens, (tokens * problem.part_count() <= 64 ? 2 : 1) * line));
  }
  std::ranges::copy(elastic, std::back_inserter(variants));
  return variants;
}

std::vector<Variant> mixed_input_variants(const Problem& problem, int64_t bucket) {
  const int line = kLineBytes / problem.token_bytes();
  std::vector<Variant> variants;
  for (const int tokens : token_tiles(problem, bucket)) {
    for (const int tile_k : {64, 128, 256, 512}) {
      // A smaller tile_k costs barriers and a larger one leaves too few stages, but groups of any size must find one.
      const int token_bytes = tokens * tile_k * problem.token_bytes();
      const int row_bytes = tile_k * problem.weight_bits() / 8;
      const bool usual = row_bytes >= 64 && row_bytes <= 256 && token_bytes <= 32 << 10 &&
                         (row_bytes >= 128 || token_bytes >= 8 << 10);
      if (!usual && problem.narrow()->suits_tile_k(256)) continue;
      for (const int consumers : streamed_consumers(problem, {1, 2, 3})) {
        if (consumers < 3 && token_bytes <= 16 << 10)
          variants.push_back(transposed(problem, Kind::Streamed, consumers, tokens, tile_k, 2));
        if (tokens >= 32 || problem.part_count() > 1 || consumers > 3)
          variants.push_back(transposed(problem, Kind::Streamed, consumers, tokens, tile_k));
      }
    }
  }
  std::vector<int> widths{64, 96, 128, 160, 192, 256};
  // Every expert has a last tile, so a close fit gains more.
  if (problem.expert_rows) widths.insert(widths.end(), {16, 32, 144, 176});
  for (const int tokens : widths) {
    if (tokens > std::max<int64_t>(bucket, 64)) continue;
    for (const int consumers : {2, 3}) {
      for (const int tile_k : {line, 2 * line, 4 * line}) {
        const int lines = tile_k / line;
        const bool usual = tokens < 64 ? tile_k * problem.weight_bits() == 1024
                                       : lines < 4 && (tile_k >= 128 || tokens > 128) && lines * tokens <= 384;
        if (usual) variants.push_back(transposed(problem, Kind::Tiled, consumers, tokens, tile_k));
      }
    }
  }
  return variants;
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

/// Those for a wave of many tiles. Where tiles are small and few, `streamed` splits K for less.
void add_stream_k_variants(const Problem& problem, std::vector<Variant>& variants) {
  if (problem.expert_rows || problem.batch_invariant) return;
  for (std::size_t i = 0, count = variants.size(); i < count; ++i) {
    const Variant variant = variants[i];
    if (variant.kind == Kind::Tiled && !variant.has_stream_k && variant.consumers > 1 && variant.tokens() >= 64 &&
        variant.mma_n % 32 == 0)
      variants.emplace_back(variant).has_stream_k = true;
  }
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

std::vector<Variant> variants_of(const Problem& problem) {
  const int64_t bucket = plan::bucket_of(problem.m);
  std::vector<Variant> variants =
      problem.narrow() != nullptr ? mixed_input_variants(problem, bucket) : dense_variants(problem, bucket);
  add_stream_k_variants(problem, variants);
  return variants;
}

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
