#include "backends/native/gemm/sm80/cost.h"
#include "backends/native/gemm/sm80/family.h"

namespace fusemm::native::sm80 {
namespace {

constexpr int kMostSplit = 8;

/// The widths of token tile that suit a bucket.
std::vector<int> token_tiles(const Problem& problem, int64_t bucket) {
  if (problem.expert_rows) {
    std::vector<int> tiles{8, 16, 32, 64, 128};
    std::erase_if(tiles, [&](int tokens) { return tokens > bucket; });
    return tiles;
  }
  if (bucket <= 32) return {static_cast<int>(bucket)};
  if (bucket == 64) return {32, 64};
  return {64, 128};
}

struct BlockShape {
  int weight_rows, token_warps, weight_warps, teams, blocks_per_sm;
};

/// The fewer the tokens, the more warps go along K. The widest shapes are also for gate and up, and for an epilogue's
/// reach. Those with the smallest share for a warp are for formats that need more registers.
std::vector<BlockShape> block_shapes(int tokens) {
  if (tokens <= 32) {
    return {{64, 1, 1, 8, 1},  {64, 1, 1, 4, 2},  {64, 1, 1, 4, 3},  {64, 1, 2, 2, 3},
            {64, 1, 4, 1, 3},  {128, 1, 2, 4, 1}, {128, 1, 2, 2, 2}, {128, 1, 4, 1, 3},
            {128, 1, 4, 2, 2}, {256, 1, 4, 2, 1}, {256, 1, 8, 1, 1}};
  }
  if (tokens <= 64) {
    return {{64, 1, 2, 2, 2},  {64, 1, 2, 2, 3},  {64, 1, 2, 4, 1},  {128, 1, 2, 2, 2},
            {128, 1, 4, 1, 2}, {128, 1, 4, 1, 3}, {128, 1, 4, 2, 1}, {256, 1, 4, 1, 2},
            {256, 1, 4, 2, 1}, {256, 1, 8, 1, 1}, {128, 2, 4, 1, 1}};
  }
  return {{64, 1, 2, 2, 2},  {128, 1, 4, 1, 2}, {128, 1, 4, 2, 1}, {128, 2, 2, 1, 2},
          {128, 2, 2, 2, 1}, {256, 1, 8, 1, 1}, {256, 2, 4, 1, 1}, {128, 2, 4, 1, 1}};
}

/// A shorter stage costs barriers, and a longer one leaves too few stages, or registers. But groups of any size must
/// find one.
bool is_usual_stage(const Problem& problem, const Variant& variant) {
  const int lines = variant.tile_k * problem.token_bytes() / kLineBytes;
  const bool has_room =
      variant.fragments() * variant.octets() <= 16 || (problem.weight_bits() == 4 && variant.fragments() == 2);
  if (variant.tokens > 16) return lines == 1 || (lines == 2 && has_room);
  const int warp_bytes = 2 * variant.fragments() * variant.tile_k * problem.weight_bits();
  if (lines == 1 && (warp_bytes > 4096 || problem.has_block_scales())) return true;
  if (lines == 1 && problem.narrow() != nullptr && !problem.narrow()->suits_tile_k(2 * variant.tile_k)) return true;
  return warp_bytes >= 2048 && warp_bytes <= 4096;
}

void add_variants(const Problem& problem, int tokens, std::vector<Variant>& variants) {
  const int line = kLineBytes / problem.token_bytes();
  for (const auto& [rows, token_warps, weight_warps, teams, blocks_per_sm] : block_shapes(tokens)) {
    for (const int tile_k : {line, 2 * line, 4 * line}) {
      const Variant variant{tokens, rows, tile_k, token_warps, weight_warps, teams, blocks_per_sm};
      const std::optional<SumOrder>& order = problem.fixed_order;
      const bool is_wanted =
          order ? teams == order->teams && tile_k == order->tile_k : is_usual_stage(problem, variant);
      if (is_wanted && lay_out(problem, {variant})) variants.push_back(variant);
    }
  }
}

std::optional<Option> option_of(const Problem& problem, const Config& config) {
  const std::optional<Layout> layout = lay_out(problem, config);
  if (!layout) return std::nullopt;
  Option option{config, *layout, estimate_us(problem, config, *layout)};
  if (config.split == 1) return option;
  if (problem.fixed_order) return std::nullopt;  // Many tokens would need too much scratch memory for the same split.
  const int64_t tiles = problem.batch * layout->token_tiles * layout->strips;
  if (tiles * config.split > int64_t{4} * problem.target.sm_count) return std::nullopt;
  option.scratch_bytes = tiles * config.split * config.tokens * config.weight_rows * 4;
  option.state_bytes = tiles * 4;
  return option;
}

}  // namespace

SumOrder order_for_any_count(Problem problem) {
  problem.prologue.reset();
  problem.combine.reset();
  // Teams make up for a lack of strips, and slow many tokens down. Any token goes to several experts.
  constexpr int kStripRows = 64, kExpertsAtOnce = 4;
  const int64_t strips =
      ceil_div(problem.n, kStripRows) * problem.part_count() * (problem.expert_rows ? kExpertsAtOnce : 1);
  const int line = kLineBytes / problem.token_bytes();
  const int most_lines = problem.narrow() != nullptr ? 2 : 1;
  for (int teams = strips > problem.target.sm_count ? 2 : 4; teams >= 1; teams /= 2) {
    for (int lines = most_lines; lines >= 1; --lines) {
      problem.fixed_order = {teams, lines * line};
      std::vector<Variant> variants;
      add_variants(problem, 16, variants);
      if (!variants.empty()) return *problem.fixed_order;
    }
  }
  return {1, line};
}

std::vector<Variant> variants_of(const Problem& problem) {
  std::vector<Variant> variants;
  const std::vector<int> tiles = token_tiles(problem, plan::bucket_of(problem.m));
  for (const int tokens : tiles) add_variants(problem, tokens, variants);
  // A format or an epilogue may leave room for fewer tokens only.
  for (int tokens = tiles.front() / 2; variants.empty() && tokens >= 8; tokens /= 2)
    add_variants(problem, tokens, variants);
  return variants;
}

std::vector<Option> options_of(const Problem& problem, const Variant& variant) {
  std::vector<Option> options;
  for (const int split : {1, 2, 3, 4, 6, 8}) {
    if (const std::optional<Option> option = option_of(problem, {variant, split})) options.push_back(*option);
  }
  return options;
}

std::vector<Option> neighbours_of(const Problem& problem, const Option& option) {
  std::vector<Option> neighbours;
  Config config = option.config;
  for (config.most_stages = 2; config.most_stages < option.layout.stages; ++config.most_stages) {
    if (const std::optional<Option> neighbour = option_of(problem, config)) neighbours.push_back(*neighbour);
  }
  return neighbours;
}

std::optional<Option> option_named(const Problem& problem, std::string_view name) {
  for (const Variant& variant : variants_of(problem)) {
    Config config{variant};
    read_option(name, "split=", config.split);
    read_option(name, "stages=", config.most_stages);
    if (config.split < 1 || config.split > kMostSplit || config.most_stages > kMostStages) return std::nullopt;
    const std::optional<Option> option = option_of(problem, config);
    if (option && name_of(option->config, option->layout).starts_with(name)) return option;
  }
  return std::nullopt;
}

}  // namespace fusemm::native::sm80
