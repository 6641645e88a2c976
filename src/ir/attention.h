#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"

// The operands of decode attention, and what they must be. plan/attention.h says what it computes.
namespace fusemm::ir {

/// In the order in which a node has them. The result is [B, T, H, Dv], and the log-sum-exp f32[B, T, H].
/// With query starts, the B and T of the query, the results and the value factors are 1 and the tokens of all requests.
template <class T>
struct AttentionOperands {
  T query;                                      ///< [B, T, H, D]
  T keys, values;                               ///< [pages, S, Hkv, D] and [pages, S, Hkv, Dv]
  std::optional<T> lengths, starts;             ///< s32[B]
  std::optional<T> page_table;                  ///< s32[B, N]
  std::optional<T> query_starts;                ///< s32[B + 1]
  std::vector<T> score_factors, value_factors;  ///< Floats of 16 or 32 bits, [B, Hkv].

  /// Sorts the operands of a verified node.
  static AttentionOperands of(const AttentionAttributes& attributes, std::span<const T> all) {
    AttentionOperands operands{all[0], all[1], all[2]};
    auto next = all.begin() + 3;
    if (attributes.has_lengths) operands.lengths = *next++;
    if (attributes.has_starts) operands.starts = *next++;
    if (attributes.has_page_table) operands.page_table = *next++;
    if (attributes.packed_tokens != 0) operands.query_starts = *next++;
    operands.score_factors.assign(next, next + attributes.score_factors);
    operands.value_factors.assign(next + attributes.score_factors, all.end());
    return operands;
  }

  /// The inverse: lists them, and notes in `attributes` which there are, but for the query starts.
  std::vector<T> list(AttentionAttributes& attributes) const {
    attributes.has_lengths = lengths.has_value();
    attributes.has_starts = starts.has_value();
    attributes.has_page_table = page_table.has_value();
    attributes.score_factors = std::ssize(score_factors);
    std::vector<T> all{query, keys, values};
    for (const std::optional<T>* indices : {&lengths, &starts, &page_table, &query_starts}) {
      if (*indices) all.push_back(**indices);
    }
    all.insert(all.end(), score_factors.begin(), score_factors.end());
    all.insert(all.end(), value_factors.begin(), value_factors.end());
    return all;
  }
};

struct AttentionSizes {
  int64_t requests = 1;
  int64_t tokens = 1;               ///< Of each request; if they are packed, the most that one has.
  int64_t kv_heads = 1, group = 1;  ///< Query head h uses KV head h / group.
  int64_t qk_size = 128, v_size = 128;
  int64_t pages = 1, page_size = 1, pages_per_request = 1;  ///< A contiguous cache has one page for each slot.
  std::optional<int64_t> packed;                            ///< The query's tokens, if the requests share them.

  int64_t heads() const { return kv_heads * group; }
  int64_t capacity() const { return page_size * pages_per_request; }
  bool operator==(const AttentionSizes&) const = default;
};

constexpr bool can_attend(DType query, DType cache) {
  if (query == DType::E4M3) return is_half(cache) || cache == DType::E4M3;
  return is_half(query) && (cache == query || cache == DType::E4M3);
}

/// Why there can be no attention with these operands and this result type; empty if there can.
std::string attention_refusal(const AttentionAttributes& attributes, std::span<const TensorType> operands,
                              DType result);

/// Of operands that are not refused.
AttentionSizes attention_sizes(const AttentionAttributes& attributes, std::span<const TensorType> operands);
AttentionSizes attention_sizes(const Graph& graph, const Node& attention);

}  // namespace fusemm::ir
