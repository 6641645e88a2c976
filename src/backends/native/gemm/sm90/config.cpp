#include "backends/native/gemm/sm90/config.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/native/gemm/common/weight_tile.h"
#include "support/text.h"

namespace fusemm::native::sm90 {
namespace {

constexpr int kRegistersPerSm = 65536;
constexpr int kTileAlignment = 1024;
constexpr int kMostClusterBlocks = 8;
constexpr int kBlockColumns = 128;
constexpr int kPieceTokens = 64;
constexpr int kScaleBufferFloats = 1100;  // Of block scales.

int aligned(int64_t bytes) { return static_cast<int>(round_up(bytes, kTileAlignment)); }

bool is_promoted(const Problem& problem, const Variant& variant) {
  if (problem.narrow() != nullptr) return scales_partial_sums(problem, variant.mma_n);
  return problem.precise || problem.has_block_scales();
}

/// Three warps do it, and with more tokens they fall behind.
bool reorders_tokens(const Problem& problem, const Variant& variant) {
  const NarrowWeights* weights = problem.narrow();
  return weights != nullptr && !weights->is_packed && problem.weight_bits() == 4 && problem.token_bytes() == 2 &&
         !problem.tokens.mn_major && variant.mma_n <= 16 && !problem.batch_invariant;
}

/// One warp cannot gather a wide tile as fast as the tensor cores take it.
int producer_warps(const Problem& problem, const Variant& variant) {
  if (!problem.gathers() || variant.tokens() <= 32) return 1;
  return std::ranges::any_of(problem.supplied, [](const auto& factor) { return factor.has_value(); }) ? 2 : 3;
}

/// Whether `multicast` blocks can fetch equal parts of an operand's tile, in whole groups of eight lines.
bool divides(const Dense& operand, int rows, int multicast) {
  if (operand.mn_major) return rows % 64 == 0 && 8 % multicast == 0;
  return rows % (8 * multicast) == 0 && rows / multicast <= 256;
}

bool suits_operands(const Problem& problem, const Config& config, const Layout& layout) {
  if (config.tile_k * problem.token_bytes() % kLineBytes != 0) return false;
  if (problem.accumulator == DType::S32 && config.mma_n > 32 && config.mma_n % 16 != 0) return false;
  if (problem.gathers() && config.token_multicast() > 1) return false;
  if (!divides(problem.tokens, config.tokens(), config.token_multicast())) return false;
  if (const NarrowWeights* weights = problem.narrow())
    return layout.columns <= 256 && weights->suits_tile_k(config.tile_k);
  return divides(*problem.dense(), layout.columns, config.weight_multicast());
}

/// A thread must hold gate and up of the same columns, and a warp must hold all that is within the epilogue's reach.
bool suits_epilogue(const Problem& problem, const Variant& variant, const Layout& layout) {
  if (variant.transposed ? problem.part_count() > 1 && variant.repeats_m != 2 : layout.columns % 16 != 0) return false;
  if (problem.reach() != 0 && layout.columns % problem.reach() != 0) return false;
  if (variant.kind == Kind::Streamed) return !problem.combine || problem.combine->suits(variant.consumers);
  if (problem.prologue || problem.combine || problem.direct_epilogue.code.rearranges) return false;
  // Its lanes would add in another order than those of `streamed`.
  if (problem.batch_invariant && problem.direct_epilogue.code.has_block_sums) return false;
  return problem.reach() == 0 || (problem.reach() == kBlockColumns && !variant.transposed);
}

/// Returns the bytes of the two buffers.
int assign_scales(const Problem& problem, const Variant& variant, Layout& layout) {
  if (!problem.has_block_scales()) return 0;
  const auto granularity = [](int64_t block, int rows) {
    const auto common = static_cast<int>(std::gcd(block, rows));
    return common % 8 == 0 ? common : 1;
  };
  // An expert's tiles may start at any row.
  const bool anywhere = problem.expert_rows && problem.token_scales.factor.rows != 0;
  layout.token_granularity = anywhere ? 1 : granularity(problem.token_scales.factor.rows, variant.tokens());
  layout.weight_granularity = granularity(problem.weight_scales.factor.rows, layout.columns);
  const auto line = static_cast<int>(
      round_up(variant.tokens() / layout.token_granularity + variant.weight_rows() / layout.weight_granularity, 4) | 4);
  layout.buffer_atoms = std::clamp<int>(std::bit_floor<unsigned>(kScaleBufferFloats / line), 8, 32);
  return 2 * layout.buffer_atoms * line * 4;
}

/// Whether a wide tile of narrow weights can be promoted in pieces (kernels/gemm/sm90/mixed_input_mainloop.cuh).
bool promotes_in_pieces(const Problem& problem, const Variant& variant) {
  const NarrowWeights* weights = problem.narrow();
  if (weights == nullptr || problem.token_bytes() != 1 || !weights->is_packed || weights->format.zero) return false;
  const bool one_run = variant.tile_k == kScaleK && (!weights->format.scale || weights->format.scale->k % kScaleK == 0);
  return one_run && variant.repeats_m == 1 && variant.consumers == 2 && variant.mma_n >= 192 &&
         variant.mma_n % kPieceTokens == 0 && problem.matrices <= 2 && !problem.expert_rows;
}

bool assign_registers(const Problem& problem, const Variant& variant, Layout& layout) {
  constexpr int kAddressing = 30, kProducer = 40, kMost = 232;
  const int acc = variant.repeats_m * variant.mma_n / 2;
  const bool is_mixed = problem.narrow() != nullptr;
  const int at_entry = kRegistersPerSm / (variant.blocks_per_sm * variant.threads()) / 8 * 8;
  const int raised = std::min(kMost, (at_entry * (variant.consumers + 1) - kProducer) / variant.consumers / 8 * 8);
  const auto needed = [&] {
    const int partial = is_mixed ? acc : layout.wgmma_n / 2;
    const int granularity = variant.transposed ? layout.token_granularity : layout.weight_granularity;
    const int factors =
        granularity == 0 ? 0 : 4 + (granularity == 1 ? std::min(layout.wgmma_n / 4, 16) : layout.wgmma_n / granularity);
    const int gathering =
        is_mixed && !problem.narrow()->is_packed && !layout.reorders_tokens ? 4 * variant.repeats_m : 0;
    const int tables = problem.table.empty() ? 0 : 8 * variant.repeats_m;
    const int decoding = 8 * layout.mmas_in_flight + 25 + 32 * (variant.repeats_m - 1) + gathering + tables +
                         (problem.matrices > 1 ? 16 : 0);
    return acc + (layout.promoted ? partial : 0) + factors + (is_mixed ? decoding : kAddressing);
  };
  layout.wgmma_n = variant.mma_n;
  // A warpgroup with no other beside it must hide the latency itself.
  layout.mmas_in_flight = variant.consumers == 1 && problem.token_bytes() == 2 ? 8 : 4;
  if (layout.promoted && !is_mixed && needed() > raised && variant.mma_n % 16 == 0) layout.wgmma_n /= 2;
  if (raised > at_entry && (is_mixed || variant.kind == Kind::Tiled || needed() + kAddressing > at_entry)) {
    layout.producer_registers = kProducer;
    layout.consumer_registers = raised;
  }
  if (promotes_in_pieces(problem, variant)) {
    layout.wgmma_n = kPieceTokens;
    return true;
  }
  // ptxas also wants any one instruction to fit in the registers that a thread starts with.
  return layout.wgmma_n / 2 + kAddressing <= at_entry && needed() <= std::max(raised, at_entry);
}

/// Subtiles cost their width, and a fixed time for which 16 rows could have been done.
int subtile_for(const Problem& problem, const Variant& variant, int rows) {
  // Each matrix takes registers for a subtile of it, and transposed also an address for every fourth row.
  const int widest = std::min(rows, problem.matrices <= 1 ? 64 : variant.transposed ? 16 : 32);
  const auto cost = [&](int subtile) {
    return subtile > widest ? INT64_MAX : ceil_div(rows, subtile) * (subtile + 16);
  };
  return std::ranges::min({64, 32, 16}, {}, cost);
}

int least_buffers(const Variant& variant) { return variant.is_elastic() ? kElasticBuffers : 1; }

/// Gives `tiled` the staging buffers that fit beside a pipeline with enough stages. Returns their bytes.
int assign_staging(const Problem& problem, const Variant& variant, int room, Layout& layout) {
  int element_bytes = 0;
  for (const Lines& result : problem.staged) element_bytes += bits_of(result.dtype) / 8;
  const auto bytes_per_buffer = [&] { return variant.consumers * 64 * layout.subtile * element_bytes; };
  // Along a long K a further stage gains up to 4%, and further buffers nothing.
  const int pipeline_bytes = (!problem.expert_rows && problem.k * problem.token_bytes() > 1024 ? 216 : 160) << 10;
  const int healthy_stages = std::min(room / layout.stage_bytes, std::max(4, pipeline_bytes / layout.stage_bytes));
  int spare = room - healthy_stages * layout.stage_bytes;
  const int rows = variant.transposed ? variant.mma_n : layout.columns;
  layout.subtile = problem.reach() != 0 ? kBlockColumns : subtile_for(problem, variant, rows);
  if (layout.subtile == 64 && 2 * bytes_per_buffer() > spare) layout.subtile = 32;
  if (variant.is_elastic()) layout.subtile = problem.matrices <= 1 ? 32 : 16;
  while (spare < least_buffers(variant) * bytes_per_buffer()) spare += layout.stage_bytes;
  const int repeats = variant.repeats_m / (variant.transposed ? problem.part_count() : 1);
  const int subtiles = repeats * static_cast<int>(ceil_div(rows, layout.subtile));
  layout.staging_buffers = element_bytes == 0 ? least_buffers(variant) : std::min(subtiles, spare / bytes_per_buffer());
  return layout.staging_buffers * bytes_per_buffer();
}

int header_bytes(const Problem& problem, const Variant& variant, const Layout& layout, int scale_bytes) {
  const EpilogueCode& epilogue = problem.direct_epilogue.code;
  const int64_t expert_table = problem.expert_rows ? problem.expert_rows->table_bytes() : 0;
  return aligned(device::kBarrierBytes + (problem.prologue ? device::kPrologueBytes : 0) + expert_table + scale_bytes +
                 round_up(variant.tokens() * epilogue.row_bytes, 16) + layout.columns * epilogue.column_bytes);
}

bool assign_shared_memory(const Problem& problem, const Config& config, Layout& layout) {
  layout.stage_bytes = stage_bytes(problem, config);
  const auto budget = static_cast<int>(problem.target.shared_bytes_for(config.blocks_per_sm));
  int fixed = layout.header_bytes;
  if (fixed >= budget) return false;
  if (config.kind == Kind::Tiled) fixed += assign_staging(problem, config, budget - fixed, layout);
  // Partial sums (kernels/gemm/sm90/split_k.cuh) take the pipeline's memory, unless there is room after it. With
  // experts there must be, since the pipeline goes on to the next tile.
  const int reduction = static_cast<int>(round_up(config.mma_n / 8, config.split)) * 4 * (config.mma_m() * 8 + 32);
  const int reserved = config.kind == Kind::Streamed && problem.expert_rows ? reduction : 0;
  layout.stages = std::min({config.most_stages, device::kMostStages / (layout.reorders_tokens ? 2 : 1),
                            (budget - fixed - reserved) / layout.stage_bytes});

  int64_t pipeline = int64_t{layout.stages} * layout.stage_bytes;
  if (config.kind == Kind::Streamed) {
    if (fixed + pipeline + reduction <= budget) layout.reduction_offset = static_cast<int>(pipeline);
    pipeline = std::max<int64_t>(pipeline, layout.reduction_offset + reduction);
  }
  layout.shared_bytes = fixed + static_cast<int>(pipeline);
  return layout.stages >= 3 && layout.shared_bytes <= budget;
}

/// When `streamed` lets the next kernel start, so that the memory stays busy while this one ends.
int pdl_trigger_steps(const Problem& problem, const Config& config, const Layout& layout) {
  constexpr int kTriggerBytes = 48 << 10, kMostTriggerSteps = 6;
  if (config.kind != Kind::Streamed || !problem.pdl.is_on || config.blocks_per_sm == 1 || problem.expert_rows) return 0;
  return std::min({static_cast<int>(ceil_div(kTriggerBytes, layout.weight_bytes)), layout.stages, kMostTriggerSteps});
}

/// What the memory delivers while the first stage of a pipeline that was filled early is being multiplied.
int prefetch_steps(const Problem& problem, const Config& config, const Layout& layout) {
  constexpr int kDuringPrologue = 128 << 10;
  if (problem.expert_rows) return 0;
  if (problem.prologue) return kDuringPrologue / layout.weight_bytes;
  const int bytes = config.tokens() <= 64 ? 32 << 10 : 16 << 10;
  return layout.pdl_trigger_steps == 0 || layout.token_clusters > 1 ? 0 : std::max(1, bytes / layout.weight_bytes);
}

}  // namespace

bool goes_down_weights(const Problem& problem) { return problem.narrow() != nullptr && !problem.expert_rows; }

int stage_bytes(const Problem& problem, const Variant& variant) {
  const int row_bytes = variant.tile_k * problem.token_bytes();
  if (problem.narrow() == nullptr) return (variant.mma_m() + variant.mma_n) * row_bytes;
  const int64_t part = part_bytes(problem, variant.mma_m() / problem.part_count(), variant.tile_k);
  return aligned(int64_t{variant.mma_n} * row_bytes + problem.part_count() * part);
}

std::optional<Layout> lay_out(const Problem& problem, const Config& config) {
  Layout layout{.columns = config.weight_rows() / problem.part_count(),
                .promoted = is_promoted(problem, config),
                .reorders_tokens = reorders_tokens(problem, config),
                .producer_warps = producer_warps(problem, config)};
  layout.token_clusters = ceil_div(problem.m, int64_t{config.tokens()} * config.weight_multicast());
  layout.weight_clusters = ceil_div(problem.n, int64_t{layout.columns} * config.token_multicast());
  layout.k_steps = ceil_div(problem.k, config.tile_k);
  layout.weight_bytes = config.weight_rows() * config.tile_k * problem.weight_bits() / 8;
  const bool shaped = config.cluster_size() <= kMostClusterBlocks && config.split <= layout.k_steps &&
                      (config.kind == Kind::Streamed ? !problem.expert_rows || config.cluster_size() == config.split
                                                     : config.split == 1);
  if (!shaped || !suits_epilogue(problem, config, layout) || !suits_operands(problem, config, layout))
    return std::nullopt;
  layout.header_bytes = header_bytes(problem, config.widest(), layout, assign_scales(problem, config, layout));
  if (!assign_registers(problem, config.widest(), layout) || !assign_shared_memory(problem, config, layout))
    return std::nullopt;
  if (config.is_elastic() && layout.wgmma_n != config.most_n) return std::nullopt;
  layout.pdl_trigger_steps = pdl_trigger_steps(problem, config, layout);
  layout.prefetch_steps = prefetch_steps(problem, config, layout);
  return layout;
}

std::string name_of(const Config& config, const Layout& layout) {
  const bool tiled = config.kind == Kind::Tiled;
  return format(
      "{} {}x{}x{} warpgroups={} {} cluster={}x{} {} stages={}", tiled ? "tiled" : "streamed", config.tokens(),
      config.weight_rows(), config.tile_k, config.consumers,
      tiled ? format("transpose={}", config.transposed ? "on" : "off") : format("residents={}", config.blocks_per_sm),
      config.weight_multicast(), config.token_multicast(),
      tiled ? format("swizzle={}{}", config.raster_group, config.stream_k ? " stream-k" : "")
            : format("split={}", config.split),
      layout.stages);
}

}  // namespace fusemm::native::sm90
