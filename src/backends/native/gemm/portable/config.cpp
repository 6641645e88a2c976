#include "backends/native/gemm/portable/config.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

namespace fusemm::native::portable {
namespace {

using plan::Access;
using plan::Axis;

constexpr std::array kTileShapes{
    TileShape{.rows = 128, .columns = 256, .row_warps = 2, .column_warps = 4, .slices = 4, .efficiency = 1},
    TileShape{.rows = 128, .columns = 128, .row_warps = 2, .column_warps = 4, .slices = 4, .efficiency = 0.8},
    TileShape{
        .rows = 64, .columns = 64, .row_warps = 2, .column_warps = 2, .k_warps = 2, .slices = 4, .efficiency = 0.5},
    TileShape{.rows = 16, .columns = 32, .k_warps = 8, .slices = 2, .efficiency = 0.16},
};

Arithmetic arithmetic_of(const plan::Matmul& matmul) {
  const bool whole_f32 = matmul.precision == Precision::Highest;
  if (matmul.accumulator == DType::F64 || matmul.compute == DType::F64) return {DType::F64};
  if (matmul.compute == DType::S8) {
    // A float sum must not wrap, as an integer one of this many terms could.
    const bool could_wrap = matmul.accumulator == DType::F32 && matmul.k >= (1 << 17);
    return {could_wrap ? DType::BF16 : DType::S8, true};
  }
  if (matmul.accumulator == DType::S32) return {DType::S32};
  if (ir::is_half(matmul.compute)) return {matmul.compute, true};
  if (matmul.compute == DType::E4M3) {
    // f16 holds all FP8 and 4-bit values. Scaled ones need f32's range, and in tf32 they keep three bits more than
    // bf16.
    if (matmul.a.is_plain() && matmul.b.is_plain()) return {DType::F16, true};
    return {DType::F32, !whole_f32};
  }
  return {DType::F32, matmul.compute == DType::F32 && !whole_f32};
}

/// How far apart in memory the nearest neighbours along an axis are.
int64_t least_stride(const Access& access, Axis axis) {
  int64_t least = INT64_MAX;
  for (const plan::Term& term : access.terms) {
    if (term.axis == axis && term.divisor == 1) least = std::min(least, std::abs(term.stride));
  }
  return least;
}

/// Chooses how an operand of `rows` rows is read.
class OperandPlanner {
 public:
  /// Runs can lie along the rows only if tiles start at aligned ones.
  OperandPlanner(const plan::Operand& operand, int64_t rows, std::span<const plan::Buffer> buffers,
                 bool has_aligned_tiles, bool may_realign = true)
      : operand_(operand),
        rows_(rows),
        buffers_(buffers),
        may_realign_(may_realign),
        axis_(has_aligned_tiles && least_stride(operand.data, plan::Row) < least_stride(operand.data, plan::Column)
                  ? plan::Row
                  : plan::Column) {}

  /// A run is at least one 16-byte store. Narrow data makes it longer, up to one 16-byte load, if registers allow.
  OperandConfig choose(int tile_rows, int tile_k, const Arithmetic& arithmetic) const {
    constexpr int kMostRegisters = 12;
    const int shortest = 16 / arithmetic.bytes();
    const int points = tile_rows * tile_k / kThreads;
    const int line = axis_ == plan::Row ? tile_rows : tile_k;
    int width = std::max(shortest, std::min({128 / bits_of(operand_.data.dtype), 4 * shortest, points, line}));
    while (width > shortest && with_width(width, points).registers() > kMostRegisters) width /= 2;
    return with_width(width, points);
  }

 private:
  OperandConfig with_width(int width, int points) const {
    const auto optional = [&](const std::optional<Access>& access) {
      return access ? source(*access, width) : SourceConfig{};
    };
    return {.transposed = axis_ == plan::Row,
            .width = width,
            .runs = points / width,
            .data = data_source(width),
            .scale = optional(operand_.scale),
            .zero = optional(operand_.zero),
            .offset = optional(operand_.offset),
            .constant_zero = operand_.constant_zero,
            .table = operand_.table ? std::optional(operand_.table->dtype) : std::nullopt};
  }

  static int widest_vector(const Access& access, int width) { return std::min(width, 128 / bits_of(access.dtype)); }

  SourceConfig source(const Access& access, int width) const {
    // The end of K is left to an edge step, but no vector may hang over the last row.
    const int most = static_cast<int>(std::gcd(widest_vector(access, width), axis_ == plan::Row ? rows_ : 0));
    return {.dtype = access.dtype,
            .repeat = static_cast<int>(std::gcd(access.block(axis_), width)),
            .vector = access.vector_width(axis_, buffers_[access.buffer].alignment, most)};
  }

  SourceConfig data_source(int width) const {
    const Access& data = operand_.data;
    const SourceConfig aligned = source(data, width);
    if (!may_realign_) return aligned;
    const int vector = widest_vector(data, width);
    if (2 * aligned.vector >= vector || vector * bits_of(data.dtype) < 32 || data.stride(axis_) != 1) return aligned;
    // Runs must be evenly spaced to share a shift. Along rows, loads may reach into the next line, but no further.
    const std::optional<int64_t> spacing = data.stride(axis_ == plan::Row ? plan::Column : plan::Row);
    if (!spacing || (axis_ == plan::Row && std::abs(*spacing) < width + vector)) return aligned;
    return {.dtype = data.dtype, .vector = vector, .realigned = true};
  }

  const plan::Operand& operand_;
  int64_t rows_;
  std::span<const plan::Buffer> buffers_;
  bool may_realign_;
  Axis axis_;
};

template <class Count>
int sum_over_sources(const OperandConfig& operand, Count count) {
  int sum = 0;
  for (const SourceConfig* source : {&operand.data, &operand.scale, &operand.zero, &operand.offset}) {
    if (source->dtype) sum += count(*source);
  }
  return sum;
}

int loads_of(const SourceConfig& source, int width) {
  return width / (source.repeat * source.vector) + (source.realigned ? 1 : 0);
}

/// A thread's registers in the main loop, but for the few that every configuration needs.
int registers_of(const Config& config) {
  const TileShape& tile = config.tile;
  const int rows = tile.rows / tile.row_warps;
  const int columns = tile.columns / tile.column_warps;
  int count = rows * columns / 32 * config.arithmetic.accumulator_bytes() / 4;
  count += config.arithmetic.tensor_cores ? (rows + columns) / 4 : rows / 2 + columns;
  for (const OperandConfig* operand : {&config.a, &config.b}) {
    const int addresses = operand->transposed
                              ? operand->loads()
                              : operand->runs * sum_over_sources(*operand, [](const SourceConfig&) { return 1; });
    count += 2 * addresses + static_cast<int>(ceil_div(operand->runs, config.parts)) * operand->registers();
  }
  return count;
}

}  // namespace

int OperandConfig::loads() const {
  return sum_over_sources(*this, [&](const SourceConfig& source) { return loads_of(source, width); });
}

int OperandConfig::registers() const {
  return sum_over_sources(*this, [&](const SourceConfig& source) {
    return loads_of(source, width) * std::max(1, source.vector * bits_of(*source.dtype) / 32);
  });
}

int64_t Config::stage_bytes() const {
  const int bytes = arithmetic.bytes();
  const auto stage = [&](const OperandConfig& operand, int rows) {
    return operand.transposed ? tile_k * (rows * bytes | (bytes >= 4 ? 32 : 16)) : rows * (tile_k * bytes | 16);
  };
  const int partial_sums = (tile.k_warps - 1) * tile.rows * tile.columns * arithmetic.accumulator_bytes();
  return std::max(2 * (stage(a, tile.rows) + stage(b, tile.columns)), partial_sums);
}

std::vector<Config> configurations(const plan::Matmul& matmul, const plan::Request& request) {
  constexpr int kRegistersInFlight = 72;
  // Of 255. For Hopper ptxas gets by with the fewest beside those that are counted.
  const int most_registers = request.target.is_hopper() ? 232 : 216;
  const Arithmetic arithmetic = arithmetic_of(matmul);
  // Realigned loads turn inner steps into edges, which are summed last.
  const OperandPlanner a(matmul.a, matmul.m, request.buffers, !matmul.shares_rows(), !request.batch_invariant);
  const OperandPlanner b(matmul.b, matmul.n, request.buffers, true);
  std::vector<Config> configs;
  // Tiles divide K differently among their warps. The middle one is fair at any M.
  const std::span<const TileShape> tiles = request.batch_invariant ? std::span(kTileShapes).subspan(2, 1) : kTileShapes;
  for (const TileShape& tile : tiles) {
    const int least_k = arithmetic.slice_k() * tile.k_warps;
    const int slices = std::min(tile.slices, kThreads / least_k);
    const int tile_k = slices * least_k;
    Config config{.arithmetic = arithmetic,
                  .tile = tile,
                  .tile_k = tile_k,
                  .a = a.choose(tile.rows, tile_k, arithmetic),
                  .b = b.choose(tile.columns, tile_k, arithmetic)};
    if (registers_of(config) > most_registers) config.parts = std::min(slices, 2);
    // A small tile's step is over sooner than a load.
    const int step_registers = config.a.runs * config.a.registers() + config.b.runs * config.b.registers();
    if (tile.k_warps > 1 && config.parts == 1) config.sets = std::clamp(kRegistersInFlight / step_registers, 1, 3);
    // The smallest tile is the last resort, even if it spills.
    if (registers_of(config) <= most_registers || &tile == &tiles.back()) configs.push_back(config);
  }
  return configs;
}

Schedule schedule_of(const Config& config, const plan::Matmul& matmul, std::span<const plan::Buffer> buffers) {
  // A realigned load reaches up to a vector before and after its run, which the neighbours along K must cover.
  int64_t first = 0;
  int64_t margin = 0;
  const auto allow_for = [&](const OperandConfig& operand, const Access& data) {
    const SourceConfig& source = operand.data;
    if (!source.realigned) return;
    const bool starts_aligned = buffers[data.buffer].alignment >= ir::bytes_of(data.dtype, source.vector);
    if (!starts_aligned || data.stride(plan::Column) < 0) first = 1;
    margin = std::max<int64_t>(margin, operand.transposed ? 1 : source.vector);
  };
  allow_for(config.a, matmul.a.data);
  allow_for(config.b, matmul.b.data);
  const int64_t inner = std::max<int64_t>((matmul.k - margin) / config.tile_k - first, 0);
  // Each expert may end in a partial tile, and so may the spare rows.
  const int64_t more_tiles = matmul.shares_rows() ? matmul.batch : 0;
  return {.k = matmul.k,
          .batches = static_cast<int>(matmul.batch),
          .row_tiles = static_cast<int>(std::min(ceil_div(matmul.m, config.tile.rows) + more_tiles, matmul.m)),
          .column_tiles = static_cast<int>(ceil_div(matmul.n, config.tile.columns)),
          .first_inner_step = static_cast<int>(first),
          .inner_steps = static_cast<int>(inner),
          .edge_steps = static_cast<int>(ceil_div(matmul.k, config.tile_k) - inner)};
}

}  // namespace fusemm::native::portable
