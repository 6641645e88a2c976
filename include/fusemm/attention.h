#pragma once

#include <cstdint>
#include <optional>

#include "fusemm/graph.h"

// Attention for decoding: the last few tokens of each of B requests, against that request's keys and values in a cache.

namespace fusemm {

/// The order of a cache's dimensions. A page has S keys. A contiguous cache has one page, or slot, for each request.
enum class CacheLayout : std::uint8_t {
  NHD,  ///< [pages, S, Hkv, D]
  HND,  ///< [pages, Hkv, S, D]
};

/// Lengths, starts, slots and page tables are integers on the device, and may change from run to run. Slots and pages
/// are clamped to those that the cache has, and keys beyond a request's room are not seen.
struct AttentionOptions {
  /// [B]: how many keys each request has, those of its query tokens included. By default as many as it has room for.
  std::optional<Value> lengths;
  /// [B]: each request's slot. Without this or a page table, the cache has B slots, and request b has slot b.
  std::optional<Value> slots;
  /// [B, N]: each request's pages, in order.
  std::optional<Value> page_table;
  CacheLayout layout = CacheLayout::NHD;

  /// Multiplies the scores. By default 1 / sqrt(D).
  std::optional<double> scale;
  /// What the query, the keys and the values are multiplied by: floats of shape [], [Hkv] or [B, Hkv].
  std::optional<Value> query_scale;
  std::optional<Value> key_scale;
  std::optional<Value> value_scale;

  /// Unless 0, a token sees only this many keys, its own being the last.
  std::int64_t window = 0;
  /// Unless 0, a scaled score s becomes soft_cap * tanh(s / soft_cap).
  double soft_cap = 0;
  /// BF16, F16 or F32. By default the 16-bit type of the query or the cache, or BF16 if both are E4M3.
  std::optional<DType> result_type;

  /// [B]: each request's first key. Those below it are padding.
  std::optional<Value> starts;
  /// Key i lies at position i % room, so a length may exceed the room, and only the last keys exist.
  bool ring = false;
  /// Floats of shape [H]: for each head, one more score in the softmax, which has no value.
  std::optional<Value> sinks;
  /// [B + 1]: the query is [N, H, D], and request b has its tokens from query_starts[b] up to query_starts[b + 1], but
  /// at most `max_tokens`. A token of no request sees no key. The value scale cannot then differ between requests.
  std::optional<Value> query_starts;
  std::int64_t max_tokens = 0;
};

/// softmax(scale * query . keys) . values, in the shape of the query but for the values' head size.
///
/// The query is [B, H, D] or [B, T, H, D]. H is a multiple of Hkv, and query head h uses KV head h / (H / Hkv). The
/// query and the cache are BF16, F16 or E4M3, but not one BF16 and one F16. If the values are a slice of the keys that
/// starts at their first element, as in latent attention, the cache is read once.
///
/// The T tokens are their request's last, and each sees the keys up to its own. A token that sees none gives zeros.
/// What a cache holds where no token of a request looks has no effect on that request, even if it is NaN.
Value decode_attention(const Value& query, const Value& keys, const Value& values,
                       const AttentionOptions& options = {});

struct AttentionResult {
  Value output;
  /// F32, in the shape of the query without D: log(sum(exp(scores))), with the sink. Over no scores it is -inf.
  Value log_sum_exp;
};

/// The same, with what it takes to merge results over parts of a cache. Both come from one kernel.
AttentionResult decode_attention_with_log_sum_exp(const Value& query, const Value& keys, const Value& values,
                                                  const AttentionOptions& options = {});

}  // namespace fusemm
