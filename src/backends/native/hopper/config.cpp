#include "backends/native/hopper/config.h"

#include <algorithm>

#include "kernels/hopper/schedule.cuh"
#include "support/text.h"

namespace fusemm::native::hopper {
namespace {

constexpr int kRegistersPerSm = 65536;
constexpr int kReservedSharedBytes = 1024;  // The system's, in every block.
constexpr int kTileAlignment = 1024;
constexpr int kMostClusterBlocks = 8;
constexpr int kLineBytes = 128;

int aligned(int64_t bytes) { return static_cast<int>(round_up(bytes, kTileAlignment)); }

/// Scaling sums costs less than scaling weights while the tokens are few, and is the only exact way for FP8.
bool is_promoted(const Problem& problem, const Variant& variant) {
  const Int4* weights = problem.int4();
  if (weights == nullptr) return problem.precise;
  if (problem.token_bytes() == 1) return true;
  return weights->scale && !weights->offset && variant.right <= 32 && weights->scale->group >= 2 * variant.right;
}

/// Whether a cluster of `sharers` can fetch equal parts of an operand's tile, in whole groups of eight lines.
bool divides(const Dense& operand, int rows, int sharers) {
  if (operand.rows_inner) return rows % 64 == 0 && 8 % sharers == 0;
  return rows % (8 * sharers) == 0 && rows / sharers <= 256;
}

bool suits_operands(const Problem& problem, const Config& config, bool transposed) {
  if (config.depth * problem.token_bytes() % kLineBytes != 0) return false;
  if (problem.accumulator == DType::S32 && config.right > 32 && config.right % 16 != 0) return false;
  if (const Int4* weights = problem.int4()) {
    return config.left() <= 256 && weights->suits_depth(config.depth) &&
           divides(problem.tokens, config.right, config.cluster_left);
  }
  const Dense& weights = std::get<Dense>(problem.weights);
  return divides(transposed ? weights : problem.tokens, config.left(), config.cluster_right) &&
         divides(transposed ? problem.tokens : weights, config.right, config.cluster_left);
}

bool assign_registers(const Problem& problem, const Variant& variant, Layout& layout) {
  constexpr int kAddressing = 30, kProducer = 40, kMost = 232;
  const int sums = variant.blocks * variant.right / 2;
  const bool is_int4 = problem.int4() != nullptr;
  const int at_entry = kRegistersPerSm / (variant.residents * variant.threads()) / 8 * 8;
  const int raised = std::min(kMost, (at_entry * (variant.consumers + 1) - kProducer) / variant.consumers / 8 * 8);
  const auto needed = [&] {
    const int partial = is_int4 ? sums : layout.chunk / 2;
    return sums + (layout.promoted ? partial : 0) +
           (is_int4 ? 8 * layout.mmas_in_flight + 10 + kAddressing / 2 : kAddressing);
  };
  layout.chunk = variant.right;
  // A warpgroup with no other beside it must hide the latency itself.
  layout.mmas_in_flight = variant.consumers == 1 && problem.token_bytes() == 2 ? 8 : 4;
  if (layout.promoted && !is_int4 && needed() > raised && variant.right % 16 == 0) layout.chunk /= 2;
  if (raised > at_entry && (is_int4 || needed() + kAddressing > at_entry)) {
    layout.producer_registers = kProducer;
    layout.consumer_registers = raised;
  }
  // ptxas also wants any one instruction to fit in the registers that a thread starts with.
  return layout.chunk / 2 + kAddressing <= at_entry && needed() <= std::max(raised, at_entry);
}

int stage_bytes(const Problem& problem, const Variant& variant) {
  const int row_bytes = variant.depth * problem.token_bytes();
  const Int4* weights = problem.int4();
  if (weights == nullptr) return (variant.left() + variant.right) * row_bytes;
  int64_t bytes = int64_t{variant.right} * row_bytes + variant.left() * variant.depth / 2;
  for (const auto* values : {&weights->scale, &weights->zero, &weights->offset}) {
    if (!*values) continue;
    const int64_t elements = int64_t{variant.left()} * groups_per_stage(**values, variant);
    bytes += round_up(ir::bytes_of((*values)->data.dtype, elements), kLineBytes);
  }
  return aligned(bytes);
}

/// Gives `tiled` the staging buffers that fit beside a ring of healthy depth. Returns their bytes.
int assign_staging(const Problem& problem, const Variant& variant, int room, Layout& layout) {
  int element_bytes = 0;
  for (const Lines& result : problem.staged) element_bytes += bits_of(result.dtype) / 8;
  const auto bytes_per_buffer = [&] { return variant.consumers * 64 * layout.slice * element_bytes; };
  const int healthy_stages = std::min(room / layout.stage_bytes, std::max(4, 160 * 1024 / layout.stage_bytes));
  int spare = room - healthy_stages * layout.stage_bytes;
  layout.slice = 64;
  while (variant.right % layout.slice != 0) layout.slice /= 2;
  if (layout.slice == 64 && 2 * bytes_per_buffer() > spare) layout.slice = 32;
  while (spare < bytes_per_buffer()) spare += layout.stage_bytes;
  const int slices = variant.blocks * variant.right / layout.slice;
  layout.staging_buffers = element_bytes == 0 ? 1 : std::min(slices, spare / bytes_per_buffer());
  return layout.staging_buffers * bytes_per_buffer();
}

bool assign_shared_memory(const Problem& problem, const Config& config, Layout& layout) {
  const EpilogueCode& epilogue = problem.direct_epilogue.code;
  const int rows = layout.transposed ? config.right : config.left();
  const int columns = layout.transposed ? config.left() : config.right;
  layout.header_bytes =
      aligned(device::kBarrierBytes + round_up(rows * epilogue.row_bytes, 16) + columns * epilogue.column_bytes);
  layout.stage_bytes = stage_bytes(problem, config);
  const auto per_sm = static_cast<int>(problem.target.shared_bytes) + kReservedSharedBytes;
  const int budget = per_sm / config.residents - kReservedSharedBytes;
  int fixed = layout.header_bytes;
  if (fixed >= budget) return false;
  if (config.kind == Kind::Tiled) fixed += assign_staging(problem, config, budget - fixed, layout);
  layout.stages = std::min(device::kMostStages, (budget - fixed) / layout.stage_bytes);

  int64_t ring = int64_t{layout.stages} * layout.stage_bytes;
  if (config.kind == Kind::Streamed) {
    // Partial sums (kernels/hopper/exchange.cuh) take the ring's memory, unless there is room after it.
    const int64_t exchange = round_up(config.right / 8, config.split) * 4 * (config.left() * 8 + 32);
    if (fixed + ring + exchange <= budget) layout.exchange_offset = static_cast<int>(ring);
    ring = std::max(ring, layout.exchange_offset + exchange);
  }
  layout.shared_bytes = fixed + static_cast<int>(ring);
  return layout.stages >= 3 && layout.shared_bytes <= budget;
}

/// How `streamed` keeps the memory busy while one kernel ends and the next begins.
void plan_overlap(const Problem& problem, const Config& config, Layout& layout) {
  constexpr int kHandoverBytes = 64 << 10, kMostHandoverSteps = 6;
  constexpr double kPrefetchShare = 0.14, kMostPrefetchBytes = 8 << 20;
  if (config.kind != Kind::Streamed || !problem.overlap) return;
  if (config.residents > 1) {
    layout.handover_steps =
        std::clamp(kHandoverBytes / layout.weight_bytes, 1, std::min(layout.stages, kMostHandoverSteps));
  }
  const int64_t blocks = layout.jobs * config.cluster_size();
  const bool immutable = std::visit([](const auto& weights) { return weights.immutable; }, problem.weights);
  if (immutable && layout.right_count == 1 && blocks <= int64_t{config.residents} * problem.target.sm_count) {
    const double by_share = kPrefetchShare * static_cast<double>(layout.steps) / config.split;
    const double by_bytes = kMostPrefetchBytes / static_cast<double>(blocks * layout.weight_bytes);
    layout.prefetch_steps = static_cast<int>(std::min(by_share, by_bytes));
  }
}

}  // namespace

bool is_transposed(const Problem& problem, const Variant& variant) {
  return variant.kind == Kind::Streamed || problem.int4() != nullptr;
}

int groups_per_stage(const GroupValues& values, const Variant& variant) {
  return values.group == 0 ? 1 : static_cast<int>(ceil_div(variant.depth, values.group));
}

std::optional<Layout> lay_out(const Problem& problem, const Config& config) {
  Layout layout{.transposed = is_transposed(problem, config), .promoted = is_promoted(problem, config)};
  layout.left_rows = layout.transposed ? problem.n : problem.m;
  layout.right_rows = layout.transposed ? problem.m : problem.n;
  layout.left_count = ceil_div(layout.left_rows, int64_t{config.left()} * config.cluster_left);
  layout.right_count = ceil_div(layout.right_rows, int64_t{config.right} * config.cluster_right);
  layout.steps = ceil_div(problem.k, config.depth);
  layout.jobs = problem.batch * layout.left_count * layout.right_count;
  const int weight_bits = problem.int4() != nullptr ? 4 : 8 * problem.token_bytes();
  layout.weight_bytes = (layout.transposed ? config.left() : config.right) * config.depth * weight_bits / 8;
  const bool shaped = config.cluster_size() <= kMostClusterBlocks && config.split <= layout.steps &&
                      (config.kind == Kind::Streamed || (config.split == 1 && config.right % 16 == 0));
  if (shaped && suits_operands(problem, config, layout.transposed) && assign_registers(problem, config, layout) &&
      assign_shared_memory(problem, config, layout)) {
    plan_overlap(problem, config, layout);
    return layout;
  }
  return std::nullopt;
}

std::string name_of(const Config& config, const Layout& layout) {
  const auto m_by_n = [&](int left, int right) {
    return layout.transposed ? format("{}x{}", right, left) : format("{}x{}", left, right);
  };
  std::string name =
      format("{} {}x{} warpgroups={} residents={} cluster={}", config.kind == Kind::Tiled ? "tiled" : "streamed",
             m_by_n(config.left(), config.right), config.depth, config.consumers, config.residents,
             m_by_n(config.cluster_left, config.cluster_right));
  name += config.kind == Kind::Tiled ? format(" swizzle={}", config.band) : format(" split={}", config.split);
  return name + format(" stages={}", layout.stages);
}

}  // namespace fusemm::native::hopper
