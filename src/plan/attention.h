#pragma once

#include <optional>
#include <vector>

#include "plan/access.h"

namespace fusemm::plan {

/// Decode attention: each request's few query tokens against its keys in a cache.
///
/// A request's length counts its query tokens, which are its last. So token t sees the
/// keys below length - (tokens - 1 - t), and with a window only the last `window` of those. Keys from capacity() on do
/// not exist. No other element of the cache has any effect on the request. A token that sees no key gives zeros, and a
/// log-sum-exp of -inf.
///
/// Every access has one stride for each of the dimensions named beside it. Query head h uses KV head h / group.
struct Attention {
  int64_t requests = 1, tokens = 1, kv_heads = 1, group = 1;  ///< Each at least 1.
  int64_t head_size = 128;
  /// A contiguous cache has one page for each slot. Otherwise `page_size` is a multiple of 16. Each is at least 1.
  int64_t pages = 1, page_size = 1, pages_per_request = 1;

  Access query;                   ///< Over (request, token * heads() + head, dimension).
  Access keys, values;            ///< Over (page, key * kv_heads + KV head, dimension). Of one type.
  std::optional<Access> lengths;  ///< S32, over (request). Without it, every length is capacity().
  /// S32, over (request, 0, position), clamped to the pages there are. Without it, request r has page r.
  std::optional<Access> page_table;

  /// A score is query . key, times `scale` and these floats over (request, KV head); then cap * tanh(score / cap).
  std::vector<Access> score_factors;
  double scale = 1;
  double soft_cap = 0;  ///< 0 means none.
  int64_t window = 0;   ///< 0 means none.

  std::vector<Access> value_factors;  ///< They multiply the result.
  Access result;                      ///< F16, BF16 or F32, over the query's points.
  std::optional<Access> log_sum_exp;  ///< F32, to the base e, over (request, token * heads() + head).

  int64_t heads() const { return kv_heads * group; }
  int64_t capacity() const { return page_size * pages_per_request; }
  /// The most keys that one request reads.
  int64_t reach() const { return window == 0 || window > capacity() - tokens ? capacity() : window + tokens - 1; }
  Point query_extent() const { return {requests, tokens * heads(), head_size}; }
  Point cache_extent() const { return {pages, page_size * kv_heads, head_size}; }
  /// As explanations and tuning records count: the requests are its M.
  Point extent() const { return {kv_heads, requests, capacity()}; }
  bool operator==(const Attention&) const = default;
};

/// In elements, of an access over (request or page, token or key * heads + head, dimension).
struct HeadStrides {
  int64_t batch = 0, token = 0, head = 0, dimension = 0;
};

/// Empty unless each of the four dimensions has one stride.
std::optional<HeadStrides> head_strides(const Access& access, int64_t heads);

/// What keys and values must be: contiguous along the dimension, at an address and with strides that are multiples of
/// 16 bytes, none negative.
bool is_aligned_cache(const Access& access, int64_t kv_heads, int64_t alignment);

}  // namespace fusemm::plan
