#include "host/expert_rows.h"

#include <algorithm>
#include <random>

namespace fusemm::host {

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
