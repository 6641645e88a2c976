// Which kernels may be compiled for a matmul. options.cpp has the ways to launch them.

#include <algorithm>

#include "backends/native/gemm/sm90/family.h"

namespace fusemm::native::sm90 {
namespace {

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
  const auto elastic = [&](int consumers, int repeats, int least, int most) {
    return Variant{.consumers = consumers,
                   .repeats_m = repeats,
                   .mma_n = most,
                   .tile_k = kLineBytes / problem.token_bytes(),
                   .transposed = true,
                   .has_stream_k = !problem.batch_invariant,
                   .least_n = least,
                   .most_n = most};
  };
  // Partial sums take registers.
  if (problem.precise) return {elastic(2, 1, 96, 200), elastic(2, 2, 80, 128)};
  return {elastic(2, 1, 96, 256), elastic(3, 1, 96, 192), elastic(2, 2, 80, 176)};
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
      return each.consumers == 2 && each.repeats_m == problem.part_count() && each.has_width(tokens);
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

/// Those for a wave of many tiles. Where tiles are small and few, `streamed` splits K for less.
void add_stream_k_variants(const Problem& problem, int64_t bucket, std::vector<Variant>& variants) {
  if (problem.expert_rows || problem.batch_invariant || bucket < 64) return;
  for (std::size_t i = 0, count = variants.size(); i < count; ++i) {
    const Variant variant = variants[i];
    if (variant.kind == Kind::Tiled && !variant.has_stream_k && variant.consumers > 1 && variant.tokens() >= 64 &&
        variant.mma_n % 32 == 0)
      variants.emplace_back(variant).has_stream_k = true;
  }
}

}  // namespace

std::vector<Variant> variants_of(const Problem& problem) {
  const int64_t bucket = plan::bucket_of(problem.m);
  std::vector<Variant> variants =
      problem.narrow() != nullptr ? mixed_input_variants(problem, bucket) : dense_variants(problem, bucket);
  add_stream_k_variants(problem, bucket, variants);
  return variants;
}

}  // namespace fusemm::native::sm90
