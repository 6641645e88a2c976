#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fusemm/attention.h"
#include "support/integers.h"
#include "tests/support/reference.h"

namespace fusemm::attention_test {

using enum DType;

/// The parameters of a problem's graph. What only some have follows: pages or slots, scales, starts, query starts
/// and sinks. A latent cache leaves the values unused.
enum Parameter : std::uint8_t { Query, Keys, Values, Lengths, Pages };

struct Problem {
  DType query = BF16, cache = BF16;
  int64_t head_size = 128, kv_heads = 2, group = 8, tokens = 1;
  std::vector<double> lengths;  ///< They need not be in range.
  int64_t capacity = 0;         ///< By default the longest, in whole pages.
  int64_t page_size = 0;        ///< 0 for a contiguous cache.
  int64_t pages = 0;            ///< Or slots. By default those that are used, and some more.
  bool has_slots = false;
  bool has_wild_pages = false;  ///< Even entries that are used are out of range.
  CacheLayout layout = CacheLayout::NHD;
  int64_t window = 0;
  double soft_cap = 0;
  std::optional<int> scale_rank;  ///< Of the query's, the keys' and the values' scales, if there are any.
  double query_size = 1;          ///< Multiplies the query, and divides the scores.
  bool has_log_sum_exp = false;
  std::optional<DType> result;
  int64_t value_size = head_size;
  bool is_latent = false;
  std::vector<double> starts;  ///< They need not be in range.
  bool is_ring = false;
  bool has_sinks = false;
  std::vector<double> query_starts;  ///< Neither need these. `tokens` is then the most of one request.
  int64_t packed_tokens = 0;
};

/// The cache holds NaN wherever no token looks, and the entries of the page table that nothing uses are out of range.
test::Case case_of(const Problem& problem);

/// The graph alone, with `problem.pages` pages.
Graph graph_of(const Problem& problem);

// Together they have every feature. They share types, head sizes and row counts where they can, to need few kernels.
std::vector<Problem> types_and_head_sizes();
std::vector<Problem> head_ratios_and_tokens();
std::vector<Problem> pages_and_slots();
std::vector<Problem> windows_and_caps();
std::vector<Problem> ragged_lengths();
std::vector<Problem> hostile_inputs();
std::vector<Problem> odd_head_sizes();
std::vector<Problem> latent_caches();
std::vector<Problem> padding_rings_and_sinks();
std::vector<Problem> packed_tokens();

/// Any mix of those features, with sizes that every main loop takes.
Problem random_problem(int seed);

/// Graphs around attention, each with the number of steps that it should take.
std::vector<test::Case> views_and_neighbours();

}  // namespace fusemm::attention_test
