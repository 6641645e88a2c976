#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"

// The operands of decode attention, and what they must be. plan/attention.h says what it computes.
namespace fusemm::ir {

inline constexpr int64_t kMaxQueryTokens = 8;
inline constexpr int64_t kMaxHeadRatio = 128;
inline constexpr int64_t kPageUnit = 16, kMaxPageSize = 256;
inline constexpr int kMaxAttentionFactors = 4;  ///< Of each sort.

/// In the order in which a node has them. The result is [B, T, H, D], and the log-sum-exp f32[B, T, H].
template <class T>
struct AttentionOperands {
  T query;                                      ///< [B, T, H, D]
  T keys, values;                               ///< [pages, S, Hkv, D]
  std::optional<T> lengths;                     ///< s32[B]
  std::optional<T> page_table;                  ///< s32[B, N]. With N = 1 it picks slots of any size.
  std::vector<T> score_factors, value_factors;  ///< Floats of 16 or 32 bits, [B, Hkv].

  /// Sorts the operands of a verified node.
  static AttentionOperands of(const AttentionAttributes& attributes, std::span<const T> all) {
    AttentionOperands operands{all[0], all[1], all[2]};
    auto next = all.begin() + 3;
    if (attributes.has_lengths) operands.lengths = *next++;
    if (attributes.has_page_table) operands.page_table = *next++;
    operands.score_factors.assign(next, next + attributes.score_factors);
    operands.value_factors.assign(next + attributes.score_factors, all.end());
    return operands;
  }

  /// The inverse: lists them, and notes in `attributes` which there are.
  std::vector<T> list(AttentionAttributes& attributes) const {
    attributes.has_lengths = lengths.has_value();
    attributes.has_page_table = page_table.has_value();
    attributes.score_factors = std::ssize(score_factors);
    std::vector<T> all{query, keys, values};
    if (lengths) all.push_back(*lengths);
    if (page_table) all.push_back(*page_table);
    all.insert(all.end(), score_factors.begin(), score_factors.end());
    all.insert(all.end(), value_factors.begin(), value_factors.end());
    return all;
  }
};

constexpr bool can_attend(DType query, DType cache) {
  if (query == DType::E4M3) return is_half(cache) || cache == DType::E4M3;
  return is_half(query) && (cache == query || cache == DType::E4M3);
}

/// Why there can be no attention with these operands and this result type; empty if there can.
std::string attention_refusal(const AttentionAttributes& attributes, std::span<const TensorType> operands,
                              DType result);

}  // namespace fusemm::ir
