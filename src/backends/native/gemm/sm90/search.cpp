#include "backends/native/gemm/sm90/search.h"

#include <algorithm>
#include <charconv>

#include "backends/native/gemm/sm90/ranges.h"

namespace fusemm::native::sm90 {
namespace {

constexpr int kMostRasterGroup = 32;

/// The same kernel with other raster groups and with fewer stages, for the tuner to try.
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

void sort(std::span<Option> options) { std::ranges::stable_sort(options, {}, &Option::us); }

}  // namespace

std::vector<Option> ranked_options(const Problem& problem) {
  std::vector<Option> options;
  for (const Variant& variant : variants_of(problem))
    std::ranges::copy(options_of(problem, variant), std::back_inserter(options));
  if (options.empty()) return options;
  sort(options);
  for (const Variant& variant : variants_for_bucket(problem)) {
    const auto quickest = std::ranges::find_if(options, [&](const Option& option) { return variant == option.config; });
    if (quickest != options.end()) quickest->serves_bucket = true;
  }
  const auto best = std::ranges::find_if(options, &Option::serves_bucket);
  if (best != options.end()) std::rotate(options.begin(), best, best + 1);
  std::ranges::copy(neighbours_of(problem, options.front()), std::back_inserter(options));
  sort(std::span(options).subspan(1));
  return options;
}

std::optional<Option> option_named(const Problem& problem, std::string_view name) {
  const auto number_after = [&](std::string_view label, int& number) {
    const std::size_t at = name.find(label);
    if (at != std::string_view::npos)
      std::from_chars(name.data() + at + label.size(), name.data() + name.size(), number);
  };
  for (const Variant& variant : variants_of(problem)) {
    for (Option listed : options_of(problem, variant)) {
      Config& config = listed.config;
      number_after("swizzle=", config.raster_group);
      number_after("stages=", config.most_stages);
      if (config.raster_group < 1 || config.raster_group > kMostRasterGroup) return std::nullopt;
      if (config.most_stages < 1 || config.most_stages > device::kMostStages) return std::nullopt;
      const std::optional<Option> option = option_of(problem, config);
      if (option && name_of(option->config, option->layout).starts_with(name)) return option;
    }
  }
  return std::nullopt;
}

}  // namespace fusemm::native::sm90
