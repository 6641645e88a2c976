#pragma once

#include <functional>
#include <optional>
#include <span>

#include "host/lanes.h"

// Sums of products on the host, for the reference and the CPU back end.
namespace fusemm::host {

/// The rows [begin, end) of one batch of a matmul.
struct RowRange {
  int64_t batch = 0, begin = 0, end = 0;
  bool is_spare = false;  ///< No group has these rows, so their accumulators are 0.
};

/// One range for each count, clamped. Unless `masked` they follow one another, and a spare range of the last batch
/// takes what is left.
std::vector<RowRange> deal_rows(std::span<const int64_t> counts, int64_t rows, bool masked);

/// Counts such as a model has, for when there are no real ones: somewhat uneven, and nearly all rows are used.
std::vector<int64_t> sample_counts(int64_t groups, int64_t rows, bool masked);

/// sum[batch, row, column] = sum over k of a[batch, row, k] * b[batch, column, k].
struct Matmul {
  static constexpr int64_t kTileK = 128;
  /// Fills up to kTileK lanes of type `wide` with one row of an operand, from `k` on.
  using Reader = std::function<void(int64_t batch, int64_t row, int64_t k, std::span<Lane> lanes)>;

  int64_t batch = 1, m = 1, n = 1, k = 0;
  DType wide = DType::F64;  ///< What is multiplied and summed: F64 or S64.
  Reader a, b;
  Reader paired_b;                              ///< If there is one, every tile has its accumulators as well.
  std::optional<std::vector<RowRange>> ranges;  ///< Of a grouped matmul: the only rows to compute.
};

/// A finished rectangle of accumulators.
struct Tile {
  static constexpr int64_t kSize = 256;

  int64_t batch = 0, row = 0, column = 0;
  int64_t rows = 0, columns = 0;
  Lane* accumulators = nullptr;
  Lane* paired_accumulators = nullptr;

  /// `i` counts from the tile's first row.
  std::span<Lane> row_of_accumulators(int64_t i) const {
    return {accumulators + i * kSize, static_cast<std::size_t>(columns)};
  }
  /// The same rectangle, for `paired_b`.
  Tile paired() const { return {batch, row, column, rows, columns, paired_accumulators}; }
};

/// Hands over every tile, from all cores. Each sum adds its terms in the order of k.
void multiply(const Matmul& matmul, const std::function<void(const Tile&)>& finish);

}  // namespace fusemm::host
