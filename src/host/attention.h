#pragma once

#include <functional>
#include <span>
#include <vector>

#include "host/lanes.h"
#include "ir/attention.h"

// Decode attention on the host, in double, for the reference and the CPU back end.
namespace fusemm::host {

/// As plan::Attention, with functions in place of its accesses. They may be called from any thread.
struct Attending : ir::AttentionSizes {
  /// Fills F64 lanes with one head. The row is token * heads + head of a request, or key * kv_heads + head of a page.
  using Reader = std::function<void(int64_t request_or_page, int64_t row, std::span<Lane> lanes)>;
  using Factor = std::function<double(int64_t request, int64_t kv_head)>;

  ir::AttentionParams params;
  Reader query, keys;
  Reader values;  ///< Without it, only the log-sum-exp means anything.
  /// Each may be absent. What they give need not be in range.
  std::function<int64_t(int64_t request)> length, start, query_start;
  std::function<int64_t(int64_t request, int64_t position)> page;
  std::vector<Factor> score_factors, value_factors;
};

using AttentionSink = std::function<void(int64_t batch, int64_t row, std::span<Lane> result, double log_sum_exp)>;

/// Hands over every row of the result, from all cores. It reads only the keys and values that some token sees, and
/// the bits do not depend on the number of cores.
void attend(const Attending& attending, const AttentionSink& finish);

/// Lengths such as a server has, for when there are no real ones: somewhat uneven, and nearly all the room is used.
std::vector<int64_t> sample_lengths(int64_t requests, int64_t capacity);
/// Query starts that deal the tokens out evenly, as far as `most` for each request.
std::vector<int64_t> sample_query_starts(int64_t requests, int64_t tokens, int64_t most);
/// Entries for a page table: the pages in a random order, none twice while there are enough.
std::vector<int64_t> sample_pages(int64_t entries, int64_t pages);

}  // namespace fusemm::host
