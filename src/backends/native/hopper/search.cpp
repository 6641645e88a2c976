#include "backends/native/hopper/search.h"

#include <algorithm>

#include "backends/native/hopper/cost.h"

namespace fusemm::native::hopper {
namespace {

constexpr int kLineBytes = 128;

/// The widths of token tile that suit a bucket.
std::vector<int> token_tiles(int64_t bucket) {
  if (bucket <= 64) return {static_cast<int>(bucket)};
  return {64, 128};
}

std::vector<Variant> dense_variants(const Problem& problem, int64_t bucket) {
  const int line = kLineBytes / problem.token_bytes();
  std::vector<Variant> variants;
  // Deep stages read longer runs of each weight row, which the memory likes.
  for (const int tokens : token_tiles(bucket)) {
    for (const int residents : {1, 2}) {
      const int lines = (tokens <= 32 ? 4 : 2) / residents;
      variants.push_back({Kind::Streamed, 1, 1, tokens, lines * line, residents});
      variants.push_back({Kind::Streamed, 2, 1, tokens, std::max(1, lines / 2) * line, residents});
    }
  }
  const int consumers = bucket <= 64 ? 1 : 2;
  for (const int columns : {32, 48, 64, 96, 128, 160, 192, 224, 256}) {
    variants.push_back({Kind::Tiled, consumers, 1, columns, (columns <= 64 ? 2 : 1) * line});
  }
  if (bucket >= 128) variants.push_back({Kind::Tiled, 1, 1, 64, 2 * line});
  if (bucket >= 256) variants.push_back({Kind::Tiled, 2, 2, 128, line});
  return variants;
}

std::vector<Variant> int4_variants(const Problem& problem, int64_t bucket) {
  const int line = kLineBytes / problem.token_bytes();
  std::vector<Variant> variants;
  for (const int tokens : token_tiles(bucket)) {
    for (const int depth : {64, 128, 256, 512}) {
      // Shallower stages cost barriers and deeper ones leave too few, but groups of any size must find a depth.
      const int token_bytes = tokens * depth * problem.token_bytes();
      const bool usual = depth >= 128 && token_bytes <= 32 << 10 && (depth >= 256 || token_bytes >= 8 << 10);
      if (!usual && problem.int4()->suits_depth(256)) continue;
      for (const int consumers : {1, 2, 3}) {
        if (consumers < 3 && token_bytes <= 16 << 10)
          variants.push_back({Kind::Streamed, consumers, 1, tokens, depth, 2});
        if (tokens >= 32) variants.push_back({Kind::Streamed, consumers, 1, tokens, depth, 1});
      }
    }
  }
  for (const int tokens : {64, 96, 128, 160, 192, 256}) {
    if (tokens > std::max<int64_t>(bucket, 64)) break;
    for (const int consumers : {2, 3}) {
      for (const int lines : {1, 2}) {
        const bool usual = lines * line >= 128 || tokens >= 160;
        if (usual && lines * tokens <= 384) variants.push_back({Kind::Tiled, consumers, 1, tokens, lines * line});
      }
    }
  }
  return variants;
}

std::vector<Config> configs_of(const Problem& problem, const Variant& variant) {
  const bool transposed = is_transposed(problem, variant);
  const int64_t left_tiles = ceil_div(transposed ? problem.n : problem.m, variant.left());
  const int64_t right_tiles = ceil_div(transposed ? problem.m : problem.n, variant.right);
  const bool shares_left = right_tiles > 1 && problem.int4() == nullptr;
  std::vector<Config> configs{{variant}};
  if (shares_left) configs.push_back({variant, 1, 2});
  if (variant.kind == Kind::Tiled) {
    if (left_tiles > 1) configs.push_back({variant, 2, 1});
    return configs;
  }
  for (const int split : {2, 3, 4, 6, 8}) {
    const int64_t blocks = problem.batch * left_tiles * right_tiles * split;
    if (blocks <= int64_t{3} * problem.target.sm_count) configs.push_back({variant, 1, 1, split});
  }
  return configs;
}

}  // namespace

std::vector<Option> options_for(const Problem& problem) {
  const int64_t bucket = plan::bucket_of(problem.m);
  std::vector<Option> options;
  for (const Variant& variant :
       problem.int4() != nullptr ? int4_variants(problem, bucket) : dense_variants(problem, bucket)) {
    for (const Config& config : configs_of(problem, variant)) {
      if (const auto layout = lay_out(problem, config))
        options.push_back({config, *layout, estimate_us(problem, config, *layout)});
    }
  }
  std::ranges::stable_sort(options, {}, &Option::us);
  return options;
}

std::vector<Option> ranked_options(const Problem& problem) {
  std::vector<Option> options = options_for(problem);
  if (options.empty()) return options;
  Problem largest = problem;
  largest.m = plan::bucket_of(problem.m);
  const Variant shared = options_for(largest).front().config;
  const auto best = std::ranges::find_if(options, [&](const Option& option) { return shared == option.config; });
  if (best != options.end()) std::rotate(options.begin(), best, best + 1);
  return options;
}

}  // namespace fusemm::native::hopper
