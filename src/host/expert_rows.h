#pragma once

#include <span>
#include <vector>

#include "support/integers.h"

// What the counts of a grouped matmul mean, for all that runs on the host.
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

}  // namespace fusemm::host
