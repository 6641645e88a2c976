#pragma once

#include <optional>
#include <vector>

#include "ir/attention.h"
#include "plan/expression.h"

namespace fusemm::plan {

/// Decode attention: each request's few query tokens against its keys in a cache, then the epilogue.
///
/// A request's length counts its query tokens, which are its last. So token t of n sees the keys from the request's
/// start up to length - (n - 1 - t), and with a window only the last `window` of those. Keys from capacity() on do not
/// exist, unless the cache is a ring. No other element of the cache has any effect on the request. A token that sees no
/// key gives zeros, and a log-sum-exp of -inf.
///
/// Every size is at least 1. Every access has one stride for each of the dimensions named beside it.
struct Attention : ir::AttentionSizes {
  static constexpr int kOutput = 0, kLogSumExp = 1;  ///< The epilogue's accumulators, both F32.

  ir::AttentionParams params;
  Access query;                           ///< Over (request, token * heads() + head, dimension).
  Access keys, values;                    ///< Over (page, key * kv_heads + KV head, dimension). Of one type.
  std::optional<Access> lengths, starts;  ///< S32, over (request). Without them, capacity() and 0.
  /// S32, over (request, 0, position), clamped to the pages there are. Without it, request r has page r.
  std::optional<Access> page_table;
  /// S32, over (request) and one more, if the tokens are packed. Each is clamped to lie between those before it and the
  /// query's end. A request has the first `tokens` from its own up to the next; any other token sees no key.
  std::optional<Access> query_starts;
  std::vector<Access> score_factors;  ///< Floats over (request, KV head), which multiply as the scale does.
  /// Over result_extent(). It reduces only blocks of kEpilogueBlock columns, and moves no accumulator and no store.
  Expression epilogue;

  /// The most keys that one request reads.
  int64_t reach() const;
  /// Whether each value is the first part of its key, in the same memory.
  bool is_latent() const { return values == keys && v_size <= qk_size; }
  /// Of a key and its value.
  int64_t elements_per_key() const { return is_latent() ? qk_size : qk_size + v_size; }
  Point query_extent() const { return {packed ? 1 : requests, packed.value_or(tokens) * heads(), qk_size}; }
  Point result_extent() const { return {query_extent()[Batch], query_extent()[Row], v_size}; }
  Point cache_extent(int64_t head_size) const { return {pages, page_size * kv_heads, head_size}; }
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

/// What keys and values must be: contiguous along the dimension, with no negative stride. If a head's size allows it,
/// their address and strides are multiples of 16 bytes.
bool is_aligned_cache(const Access& access, int64_t kv_heads, int64_t head_size, int64_t alignment);

}  // namespace fusemm::plan
