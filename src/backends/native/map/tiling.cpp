#include "backends/native/map/tiling.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "plan/features.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

using ir::Op;
using plan::Access;
using Kind = plan::Value::Kind;

constexpr int kWarp = 32;
constexpr int kSmallBlock = 128;
constexpr int kLargeBlock = 512;  // The largest whose threads can have 128 registers.

int at_most(int64_t value, int limit) { return static_cast<int>(std::clamp<int64_t>(value, 1, limit)); }
int power_above(int64_t value, int limit) { return static_cast<int>(std::bit_ceil<unsigned>(at_most(value, limit))); }
int power_below(int64_t value, int limit) { return static_cast<int>(std::bit_floor<unsigned>(at_most(value, limit))); }

/// The distance in memory between most neighbours along an axis; 0 if they are the same element.
int64_t step_along(const Access& access, plan::Axis axis) {
  const auto finest = std::ranges::find_if(
      access.terms, [&](const plan::Term& term) { return term.axis == axis && term.divisor == 1; });
  return finest == access.terms.end() ? 0 : std::abs(finest->stride);
}

/// Whether lanes that differed in their columns alone would each use a sliver of a sector.
bool lies_along_rows(const Access& access) {
  return step_along(access, plan::Row) == 1 && step_along(access, plan::Column) >= 16;
}

/// Roughly the instructions of a value.
int length_of(const plan::Value& value) {
  if (value.kind == Kind::Constant) return 0;
  if (value.kind == Kind::Load && !value.operands.empty()) return 8;
  if (value.kind != Kind::Pointwise) return value.kind == Kind::Reduce ? 8 : 1;
  const int wide = bits_of(value.dtype) == 64 ? 4 : 1;
  if ((value.op >= Op::Sin && value.op <= Op::Tan) || (value.op >= Op::Remainder && value.op <= Op::Atan2)) {
    return 150 * wide;
  }
  return (value.op >= Op::Exp && value.op <= Op::Cbrt) || value.op == Op::Divide ? 16 * wide : 1;
}

/// What the choice depends on.
struct Needs {
  std::vector<Access> dense;  ///< The accesses that have an element for every point.
  int held_bits = 0;          ///< Of registers, for the loads of one point.
  int result_bits = 0;        ///< The same for its results, which wait for the rest of their cell.
  int length = 0;             ///< The instructions of one point.
  int64_t least_block = 0;    ///< Of the block reductions; 0 if there is none.
  bool reduces_rows = false, has_maxima = false, has_column_maxima = false;
  bool keeps_order = false;  ///< Its reductions round, and must do so alike wherever the map runs.

  /// As many as neither spill nor take long to compile.
  int most_points() const {
    return power_below(std::min(2048 / std::max(held_bits, 1), 4096 / std::max(length, 1)), length <= 2 ? 128 : 64);
  }
  int largest_cell() const { return power_below(2048 / std::max(result_bits, 1), most_points()); }
};

Needs needs_of(const Emitter& emitter) {
  Needs needs;
  const auto note = [&](const Access& access) {
    const bool spans_rows = emitter.extent()[plan::Row] == 1 || step_along(access, plan::Row) != 0;
    if (spans_rows && step_along(access, plan::Column) != 0) needs.dense.push_back(access);
  };
  for (plan::ValueId id = 0; id < std::ssize(emitter.expression().values); ++id) {
    const plan::Value& value = emitter[id];
    const bool varies_by_column = (emitter.variation(id) & plan::bit(plan::Column)) != 0;
    if (varies_by_column || value.kind == Kind::Reduce) needs.length += length_of(value);
    needs.keeps_order |= emitter.is_batch_invariant() && value.kind == Kind::Reduce && ir::is_float(value.dtype) &&
                         (value.op == Op::Add || value.op == Op::Multiply);
    if (is_row_reduction(value)) {
      needs.reduces_rows = true;
    } else if (value.block != 0) {
      needs.least_block = std::gcd(needs.least_block, value.block);
    } else if (value.kind == Kind::Reduce) {
      needs.has_maxima = true;
      needs.has_column_maxima |= varies_by_column;
      needs.held_bits += varies_by_column ? 32 : 0;
    } else if (value.kind == Kind::Load && varies_by_column) {
      note(value.access);
      const plan::Axis axis = lies_along_rows(value.access) ? plan::Row : plan::Column;
      const int width = value.operands.empty() ? emitter.vector_width(value.access, axis)
                                               : emitter.shifted_width(value.access, value.operands[0]);
      needs.held_bits += value.access.block(plan::Column) >= 16 ? 4 : std::max(bits_of(value.access.dtype), 32 / width);
    }
  }
  for (const plan::Store& store : emitter.expression().stores) {
    note(store.access);
    needs.least_block = std::gcd(needs.least_block, store.block);
    if ((store.axes & plan::bit(plan::Column)) == 0 || store.block != 0) continue;
    needs.length += 1;
    needs.result_bits += std::max(bits_of(store.access.dtype), 16);
  }
  return needs;
}

/// The longest run that some access moves at once. None of them moves more than 16 bytes, or lanes would leave gaps.
int run_along(const Emitter& emitter, const Needs& needs, plan::Axis axis) {
  int longest = 1;
  int limit = 16;
  for (const Access& access : needs.dense) {
    if (lies_along_rows(access) != (axis == plan::Row)) continue;
    const int width = emitter.vector_width(access, axis);
    longest = std::max(longest, width);
    if (width > 1) limit = std::min(limit, 128 / bits_of(access.dtype));
  }
  return std::min(longest, limit);
}

class Chooser {
 public:
  explicit Chooser(const Emitter& emitter) : needs_(needs_of(emitter)), columns_(emitter.extent()[plan::Column]) {
    Spread& rows = tiling_.rows;
    Spread& columns = tiling_.columns;
    rows.run = run_along(emitter, needs_, plan::Row);
    columns.run = run_along(emitter, needs_, plan::Column);
    if (needs_.reduces_rows) rows.run = std::min(rows.run, 8);  // Each row has its own totals.
    while (cell() > needs_.largest_cell()) (rows.run > columns.run ? rows.run : columns.run) /= 2;
    if (needs_.keeps_order) {  // The accesses' widths depend on addresses, and on whether there is a second row.
      rows.run = 1;
      columns.run = columns_ <= kWarp ? 1 : static_cast<int>(std::gcd(columns_, 8));
    }
    if (needs_.least_block != 0) fit_blocks(std::max(plan::reduced_block(emitter.expression()), needs_.least_block));
    row_length_ = ceil_div(columns_, columns.run);
    most_cells_ = std::max(needs_.most_points() / cell(), 1);
    // Enough loads in flight to cover the memory's latency, and no more, so that few rows still use many threads.
    cells_ = std::min(cell() >= 32 ? 1 : std::clamp(16 / cell(), 2, 8), most_cells_);
  }

  MapTiling choose() {
    if (needs_.keeps_order && needs_.reduces_rows) return take_rows_in_order(kSmallBlock);
    if (needs_.reduces_rows || row_length_ == 0) {
      take_whole_rows();
    } else {
      take_tiles();
    }
    return tiling_;
  }

  /// With few rows only the latency counts, so a row is spread over all the threads that it can keep busy.
  MapTiling choose(int threads, int strip) {
    if (crosses() || row_length_ == 0) fail("within another kernel, a map reads and writes only along rows");
    if (strip != 0) return take_strips(threads, strip);
    if (needs_.keeps_order && needs_.reduces_rows) return take_rows_in_order(threads);
    if (columns_ <= kWarp && needs_.least_block == 0) return take_points(threads);
    const int warps = threads / kWarp;
    int across = 1;
    while (across < warps && (warps % across != 0 || across * kWarp < row_length_)) ++across;
    deal_threads(across > 1 ? across * kWarp : at_most(row_length_, kWarp), threads);
    const int64_t runs = ceil_div(row_length_, tiling_.columns.threads());
    // A lone warpgroup has the registers of two.
    const int most_runs = most_cells_ * (threads == kSmallBlock && needs_.held_bits <= 16 ? 2 : 1);
    if (needs_.reduces_rows) {
      tiling_.reach = runs <= most_runs ? MapTiling::Reach::WholeRow : MapTiling::Reach::Sweep;
      tiling_.columns.runs = static_cast<int>(ceil_div(runs, ceil_div(runs, most_runs)));
    } else {
      tiling_.columns.runs = at_most(runs, cells_);
    }
    if (across == 1) tiling_.rows.runs = std::min(cells_, 2);
    return tiling_;
  }

 private:
  int cell() const { return tiling_.rows.run * tiling_.columns.run; }
  bool crosses() const { return std::ranges::any_of(needs_.dense, lies_along_rows); }

  /// Makes the runs long enough for a warp to hold the largest block, and no longer than the least.
  void fit_blocks(int64_t largest) {
    if (!std::has_single_bit<std::uint64_t>(largest) || largest > plan::kLargestMapBlock ||
        largest > kWarp * needs_.least_block) {
      fail("a map reduces blocks that are powers of two, up to {} and within a factor of {}", plan::kLargestMapBlock,
           kWarp);
    }
    Spread& columns = tiling_.columns;
    columns.block = static_cast<int>(largest);
    columns.run = at_most(std::max(columns.run, columns.block / kWarp), static_cast<int>(needs_.least_block));
    tiling_.rows.run = at_most(needs_.largest_cell() / columns.run, tiling_.rows.run);
  }

  int block_lanes() const { return std::max(tiling_.columns.block / tiling_.columns.run, 1); }

  /// With accesses along both axes a warp is 4 x 8 cells, and the transposition happens within each cell.
  int most_column_lanes() const {
    if (!crosses() || needs_.keeps_order) return kWarp;
    return std::max(tiling_.rows.run < 4 && std::ranges::all_of(needs_.dense, lies_along_rows) ? 2 : 8, block_lanes());
  }

  /// Gives the columns `across` threads, and the rows what is left of a block of about `block`.
  void deal_threads(int across, int block) {
    tiling_.columns.lanes = power_above(std::max(across, block_lanes()), most_column_lanes());
    tiling_.columns.warps = static_cast<int>(ceil_div(across, tiling_.columns.lanes));
    tiling_.rows.lanes = kWarp / tiling_.columns.lanes;
    tiling_.rows.warps = std::max(block / kWarp / tiling_.columns.warps, 1);
  }

  /// Rows as short as a token's choices would leave most threads idle unless each has one point.
  MapTiling take_points(int threads) {
    tiling_.columns.run = 1;
    deal_threads(static_cast<int>(columns_), threads);
    tiling_.reach = MapTiling::Reach::WholeRow;
    return tiling_;
  }

  /// The order of a row's sum follows from its run and its threads. Every kernel that hosts a map has a warpgroup.
  MapTiling take_rows_in_order(int threads) {
    deal_threads(power_above(row_length_, kSmallBlock), threads);
    const int64_t runs = ceil_div(row_length_, tiling_.columns.threads());
    tiling_.reach = runs >= 1 && runs <= most_cells_ ? MapTiling::Reach::WholeRow : MapTiling::Reach::Sweep;
    tiling_.columns.runs = at_most(runs, most_cells_);
    return tiling_;
  }

  MapTiling take_strips(int threads, int strip) {
    deal_threads(std::gcd(strip / tiling_.columns.run, kWarp), threads);
    if (needs_.reduces_rows || strip % tiling_.columns.tile() != 0) fail("the map needs more than {} columns", strip);
    return tiling_;
  }

  void take_tiles() {
    // Maxima cost atomics for each block, and for each column of a block.
    const int block = needs_.has_maxima ? 2 * kSmallBlock : kSmallBlock;
    const bool tall = crosses() || needs_.has_column_maxima;
    const int narrow = crosses() ? most_column_lanes() : std::max(32 / tiling_.columns.run, 8);
    const int across = power_above(row_length_, tall ? narrow : block);
    deal_threads(across, block);
    tiling_.columns.runs =
        needs_.has_column_maxima ? 1 : power_above(ceil_div(row_length_, tiling_.columns.threads()), cells_);
    tiling_.rows.runs = cells_ / tiling_.columns.runs;
    if (crosses()) tiling_.least_blocks = 1;  // Left alone, ptxas spills large cells for the sake of occupancy.
  }

  void take_whole_rows() {
    const int most_cells = std::min({most_cells_, std::max(32 / cell(), 1), 16});
    int most_threads = kLargeBlock / kWarp * most_column_lanes();
    const bool is_light = needs_.held_bits <= 16 && needs_.length <= 64 && !crosses();
    if (is_light && row_length_ > int64_t{most_threads} * most_cells) most_threads *= 2;

    const int coalesced = power_above(row_length_, std::min(tiling_.columns.run >= 4 ? 8 : kWarp, most_column_lanes()));
    deal_threads(std::max(at_most(ceil_div(row_length_, cells_), most_threads), coalesced), kSmallBlock);
    const int64_t runs = ceil_div(row_length_, tiling_.columns.threads());
    tiling_.reach = runs >= 1 && runs <= most_cells ? MapTiling::Reach::WholeRow : MapTiling::Reach::Sweep;
    tiling_.columns.runs =
        at_most(runs, tiling_.reach == MapTiling::Reach::Sweep ? std::min(most_cells, 8) : most_cells);
    // With two blocks on an SM, one loads while the other computes.
    if (is_light && tiling_.threads() == kLargeBlock) tiling_.least_blocks = 2;
    if (tiling_.columns.warps == 1) tiling_.rows.runs = std::max(std::min(cells_, 2) / tiling_.columns.runs, 1);
  }

  Needs needs_;
  int64_t columns_;
  MapTiling tiling_;
  int64_t row_length_ = 0;  // In runs.
  int cells_ = 1, most_cells_ = 1;
};

}  // namespace

std::string MapTiling::name() const {
  constexpr std::array<std::string_view, 3> kReaches{"", " whole-row", " sweep"};
  return format("map {}x{} run={}x{} threads={}{}", rows.tile(), columns.tile(), rows.run, columns.run, threads(),
                kReaches.at(static_cast<std::size_t>(reach)));
}

bool is_row_reduction(const plan::Value& value) {
  return value.kind == Kind::Reduce && value.axes == plan::bit(plan::Column) && value.block == 0;
}

MapTiling choose_tiling(const Emitter& emitter) { return Chooser(emitter).choose(); }

MapTiling choose_tiling(const Emitter& emitter, int threads, int strip) {
  return Chooser(emitter).choose(threads, strip);
}

}  // namespace fusemm::native
