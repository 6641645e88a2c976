#include "backends/native/gemm/sm80/config.h"

#include <algorithm>

#include "backends/native/gemm/common/weight_tile.h"
#include "support/text.h"

namespace fusemm::native::sm80 {
namespace {

bool is_promoted(const Problem& problem, const Variant& variant) {
  if (problem.narrow() != nullptr) return scales_partial_sums(problem, 8 * variant.octets());
  return (problem.precise && !problem.widens_fp8()) || problem.has_block_scales();
}

/// A warp has the same rows of each part, within one strip of the packing. A patch holds the epilogue's reach.
bool has_shape(const Problem& problem, const Config& config, const Layout& layout) {
  const int fragments = config.fragments() / problem.part_count();
  if (fragments < 1 || fragments > 4 || layout.columns % std::max(problem.reach(), 64) != 0) return false;
  if (problem.combine && (!problem.combine->suits(config.warps() / 4) || layout.columns % (config.threads() / 2) != 0))
    return false;
  if (config.split > 1 && (problem.expert_rows || config.split * config.teams > layout.k_steps)) return false;
  // Block scales last for a whole number of promotions, and each of those for a line.
  if (problem.has_block_scales() && config.tile_k != kScaleK) return false;
  return config.tile_k * problem.token_bytes() % kLineBytes == 0 &&
         (problem.narrow() == nullptr || problem.narrow()->suits_tile_k(config.tile_k));
}

bool fits_registers(const Problem& problem, const Variant& variant, const Layout& layout) {
  constexpr int kRegistersPerSm = 65536, kMost = 255, kAddressing = 44;
  const int acc = 4 * variant.fragments() * variant.octets();
  // ptxas lets the tensor cores run far ahead of the promotions, even where no run outlasts its batch.
  const int partial_sums = layout.promoted ? acc : 0;
  int each_fragment = 4 * layout.batch_mmas * (problem.widens_fp8() ? 2 : 1),
      other = (problem.expert_rows ? 16 : 0) + (problem.widens_fp8() && problem.target.has_fp8() ? 52 : 0);
  if (const NarrowWeights* weights = problem.narrow()) {
    const plan::WeightFormat& format = weights->format;
    each_fragment += (weights->is_packed ? 6 : 12) + (format.zero ? 4 : 0) + (format.offset ? 2 : 0);
    other += problem.table.empty() ? 0 : 10 * problem.part_count();
  }
  const int team_threads = 32 * variant.team_warps();
  if (problem.gathers()) other += variant.tokens * variant.tile_k * problem.token_bytes() / 16 / team_threads;
  for (const std::optional<SuppliedFactor>& supplied : problem.supplied) {
    if (!supplied) continue;
    other += static_cast<int>(ceil_div(layout.columns, team_threads)) * problem.part_count() *
             (3 + groups_per_stage(supplied->factor, variant.tile_k));
  }
  const int needed = acc + partial_sums + each_fragment * variant.fragments() + other + kAddressing;
  return needed <= std::min(kMost, kRegistersPerSm / (variant.blocks_per_sm * variant.threads()));
}

bool assign_shared_memory(const Problem& problem, const Config& config, Layout& layout) {
  const EpilogueCode& epilogue = problem.direct_epilogue.code;
  const int64_t header = 32 + (problem.prologue ? device::kPrologueBytes : 0) +
                         (problem.expert_rows ? problem.expert_rows->table_bytes() : 0) +
                         round_up(config.tokens * epilogue.row_bytes, 16) + layout.columns * epilogue.column_bytes;
  int64_t stage = problem.part_count() * part_bytes(problem, layout.columns, config.tile_k) +
                  int64_t{config.tokens} * config.tile_k * problem.token_bytes();
  if (const auto& scales = problem.token_scales)
    stage += section_bytes(scales->factor, scales->factor.dtype, config.tokens, config.tile_k);
  layout.header_bytes = static_cast<int>(round_up(header, kLineBytes));
  layout.stage_bytes = static_cast<int>(stage);
  const int64_t room = problem.target.shared_bytes_for(config.blocks_per_sm) - layout.header_bytes;
  // Longer queues only slow the memory down.
  constexpr int64_t kMostBytesInFlight = 64 << 10;
  const int64_t weights = int64_t{config.teams} * config.weight_rows * config.tile_k * problem.weight_bits() / 8;
  layout.stages = static_cast<int>(std::min<int64_t>(
      {config.most_stages, room / (config.teams * stage), 1 + ceil_div(kMostBytesInFlight, weights)}));
  layout.shared_bytes = layout.header_bytes + config.teams * layout.stages * layout.stage_bytes;
  // A team's results go through its stages, at least an octet at a time (kernels/gemm/sm80/reduction.cuh).
  return layout.stages >= 2 && layout.stages * stage >= 4 * (config.weight_rows * 8 + 32);
}

}  // namespace

std::optional<Layout> lay_out(const Problem& problem, const Config& config) {
  Layout layout{.columns = config.weight_rows / problem.part_count(), .promoted = is_promoted(problem, config)};
  layout.batch_mmas = layout.promoted && problem.token_bytes() == 1 ? 4 : 2;
  layout.token_tiles = ceil_div(problem.m, config.tokens);
  layout.strips = ceil_div(problem.n, layout.columns);
  layout.k_steps = ceil_div(problem.k, config.tile_k);
  if (!has_shape(problem, config, layout) || !fits_registers(problem, config, layout) ||
      !assign_shared_memory(problem, config, layout)) {
    return std::nullopt;
  }
  return layout;
}

std::string name_of(const Config& config, const Layout& layout) {
  return format("mma {}x{}x{} warps={}x{}x{} residents={} split={} stages={}", config.tokens, config.weight_rows,
                config.tile_k, config.token_warps, config.weight_warps, config.teams, config.blocks_per_sm,
                config.split, layout.stages);
}

}  // namespace fusemm::native::sm80
