#include "host/matmul.h"

#include <algorithm>
#include <array>
#include <bit>
#include <random>
#include <vector>

#include "support/parallel.h"

namespace fusemm::host {
namespace {

constexpr int64_t kTileK = Matmul::kTileK;
constexpr int kPatch = 4;  // A square of accumulators this wide stays in registers.

// Rows of an operand over a stretch of K. Each group of kPatch rows is interleaved, in the order of use.
template <class Number>
class Panel {
 public:
  Panel(int64_t rows, int64_t length) : rows_(rows), length_(length), numbers_(round_up(rows, kPatch) * length) {}

  void load(const Matmul::Reader& read, int64_t batch, int64_t first_row, int64_t k, int64_t length) {
    std::array<Lane, kTileK> lanes;
    for (int64_t row = 0; row < rows_; ++row) {
      read(batch, first_row + row, k, std::span(lanes).first(length));
      Number* out = &numbers_[(row - row % kPatch) * length_ + row % kPatch];
      for (int64_t i = 0; i < length; ++i) out[i * kPatch] = std::bit_cast<Number>(lanes[i]);
    }
  }

  const Number* group_at(int64_t row) const { return &numbers_[row * length_]; }

 private:
  int64_t rows_, length_;
  std::vector<Number> numbers_;
};

template <class Number>
void add_patch(const Number* a, const Number* b, int64_t length, Lane* accumulators) {
  std::array<Number, kPatch * kPatch> patch;
  const auto place = [&](int i) -> Lane& { return accumulators[i / kPatch * Tile::kSize + i % kPatch]; };
  for (int i = 0; i < kPatch * kPatch; ++i) patch[i] = std::bit_cast<Number>(place(i));
  for (int64_t k = 0; k < length; ++k, a += kPatch, b += kPatch) {
#pragma GCC unroll 16
    for (int i = 0; i < kPatch * kPatch; ++i) patch[i] += a[i / kPatch] * b[i % kPatch];
  }
  for (int i = 0; i < kPatch * kPatch; ++i) place(i) = std::bit_cast<Lane>(patch[i]);
}

template <class Number>
void add_matmuls(const Matmul& matmul, const Matmul::Reader& read_b, const Tile& tile) {
  Panel<Number> a(tile.rows, std::min(matmul.k, kTileK));
  Panel<Number> b(tile.columns, std::min(matmul.k, kTileK));
  for (int64_t k = 0; k < matmul.k; k += kTileK) {
    const int64_t length = std::min(kTileK, matmul.k - k);
    a.load(matmul.a, tile.batch, tile.row, k, length);
    b.load(read_b, tile.batch, tile.column, k, length);
    for (int64_t i = 0; i < tile.rows; i += kPatch) {
      for (int64_t j = 0; j < tile.columns; j += kPatch) {
        add_patch(a.group_at(i), b.group_at(j), length, &tile.row_of_accumulators(i)[j]);
      }
    }
  }
}

// The rows of each line of tiles.
std::vector<RowRange> row_tiles_of(const Matmul& matmul) {
  std::vector<RowRange> row_tiles;
  for (RowRange rest :
       matmul.ranges ? *matmul.ranges : deal_rows(std::vector(matmul.batch, matmul.m), matmul.m, true)) {
    for (; rest.begin < rest.end; rest.begin += Tile::kSize) {
      row_tiles.emplace_back(rest).end = std::min(rest.begin + Tile::kSize, rest.end);
    }
  }
  return row_tiles;
}

}  // namespace

void multiply(const Matmul& matmul, const std::function<void(const Tile&)>& finish) {
  const std::vector<RowRange> row_tiles = row_tiles_of(matmul);
  const int64_t across = ceil_div(matmul.n, Tile::kSize);
  parallel_for(std::ssize(row_tiles) * across, 1, [&](int64_t index, int64_t /*end*/) {
    const RowRange& rows = row_tiles[index / across];
    Tile tile{rows.batch, rows.begin, index % across * Tile::kSize, rows.end - rows.begin};
    tile.columns = std::min(Tile::kSize, matmul.n - tile.column);
    const int64_t size = round_up(tile.rows, kPatch) * Tile::kSize;
    std::vector<Lane> accumulators(matmul.paired_b ? 2 * size : size);
    const auto add = ir::is_float(matmul.wide) ? add_matmuls<double> : add_matmuls<std::uint64_t>;
    tile.accumulators = accumulators.data();
    if (matmul.paired_b) tile.paired_accumulators = &accumulators[size];
    if (!rows.is_spare) add(matmul, matmul.b, tile);
    if (!rows.is_spare && matmul.paired_b) add(matmul, matmul.paired_b, tile.paired());
    finish(tile);
  });
}

std::vector<RowRange> deal_rows(std::span<const int64_t> counts, int64_t rows, bool masked) {
  std::vector<RowRange> ranges;
  int64_t next = 0;
  for (const int64_t count : counts) {
    const int64_t end = next + std::clamp<int64_t>(count, 0, rows - next);
    ranges.push_back({std::ssize(ranges), next, end});
    if (!masked) next = end;
  }
  if (!masked) ranges.push_back({std::ssize(counts) - 1, next, rows, true});
  return ranges;
}

std::vector<int64_t> sample_counts(int64_t groups, int64_t rows, bool masked) {
  std::minstd_rand random;
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random()) % limit; };
  std::vector<int64_t> counts(groups);
  if (masked) {
    for (int64_t& count : counts) count = rows - below(rows / 4 + 1);
  } else {
    for (int64_t row = 0; row < rows; ++row) ++counts[below(groups)];
  }
  return counts;
}

}  // namespace fusemm::host
