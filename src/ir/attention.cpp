#include "ir/attention.h"

#include <cmath>

#include "support/text.h"

namespace fusemm::ir {
namespace {

using Types = AttentionOperands<TensorType>;

std::string against_settings(const AttentionAttributes& attributes) {
  const auto fits_f32 = [](double x) { return std::abs(x) <= std::numeric_limits<float>::max(); };
  if (!fits_f32(attributes.scale)) return format("the scale is {}, but must be finite in f32", attributes.scale);
  if (!fits_f32(attributes.soft_cap) || attributes.soft_cap < 0) {
    return format("the soft cap is {}, but must be positive and finite in f32, or 0 for none", attributes.soft_cap);
  }
  if (attributes.window < 0) return format("the window is {}, but must be positive, or 0 for none", attributes.window);
  return "";
}

std::string against_heads(const Types& types) {
  if (types.query.shape.size() != 4 || types.keys.shape.size() != 4) {
    return "the query must be [B,T,H,D], and the keys [pages,S,Hkv,D]";
  }
  if (types.values != types.keys) return "the keys and the values must have the same type and shape";
  if (!can_attend(types.query.dtype, types.keys.dtype)) {
    return format("the query is {} and the cache {}; each must be bf16, f16 or f8e4m3fn, and not one bf16 and one f16",
                  name_of(types.query.dtype), name_of(types.keys.dtype));
  }
  const int64_t tokens = types.query.shape[1];
  const int64_t heads = types.query.shape[2];
  const int64_t kv_heads = types.keys.shape[2];
  const int64_t size = types.query.shape[3];
  if (size != types.keys.shape[3]) {
    return format("the head size is {} in the query, but {} in the cache", size, types.keys.shape[3]);
  }
  if (size != 64 && size != 128 && size != 256) return format("the head size is {}, but must be 64, 128 or 256", size);
  if (tokens < 1 || tokens > kMaxQueryTokens) {
    return format("a request has {} query tokens, but must have 1 to {}", tokens, kMaxQueryTokens);
  }
  if (heads == 0 || kv_heads == 0 || heads % kv_heads != 0 || heads / kv_heads > kMaxHeadRatio) {
    return format("there are {} query heads and {} KV heads; each KV head must have the same number, from 1 to {}",
                  heads, kv_heads, kMaxHeadRatio);
  }
  return "";
}

std::string against_pages(const Types& types) {
  const int64_t requests = types.query.shape[0];
  const int64_t page_size = types.keys.shape[1];
  if (const TensorType expected{DType::S32, {requests}}; types.lengths && types.lengths != expected) {
    return format("the lengths are {}, but must be {}", to_string(*types.lengths), to_string(expected));
  }
  int64_t pages_per_request = 1;
  if (const auto& table = types.page_table) {
    if (table->dtype != DType::S32 || table->shape.size() != 2 || table->shape[0] != requests) {
      return format("the page table is {}, but must be s32[{},N]", to_string(*table), requests);
    }
    pages_per_request = table->shape[1];
  } else if (types.keys.shape[0] != requests) {
    return format("the cache has {} slots for {} requests, so it needs slot indices or a page table",
                  types.keys.shape[0], requests);
  }
  if (pages_per_request > 1 && (page_size == 0 || page_size % kPageUnit != 0 || page_size > kMaxPageSize)) {
    return format("a page has {} keys, but must have a multiple of {}, up to {}", page_size, kPageUnit, kMaxPageSize);
  }
  if (page_size * pages_per_request > INT32_MAX) return "a request has room for more keys than an s32 can count";
  return "";
}

std::string against_factors(const Types& types) {
  const Shape shape{types.query.shape[0], types.keys.shape[2]};
  for (const auto* factors : {&types.score_factors, &types.value_factors}) {
    if (std::ssize(*factors) > kMaxAttentionFactors) {
      return format("the scores and the values may each have {} factors, not {}", kMaxAttentionFactors,
                    factors->size());
    }
    for (const TensorType& factor : *factors) {
      if (!is_half_or_single(factor.dtype) || factor.shape != shape) {
        return format("a factor is {}, but must be bf16, f16 or f32 of shape [{}]", to_string(factor),
                      join(shape, ","));
      }
    }
  }
  return "";
}

}  // namespace

std::string attention_refusal(const AttentionAttributes& attributes, std::span<const TensorType> operands,
                              DType result) {
  const int64_t factors =
      std::ssize(operands) - 3 - (attributes.has_lengths ? 1 : 0) - (attributes.has_page_table ? 1 : 0);
  if (attributes.score_factors < 0 || factors < attributes.score_factors) {
    return "it takes a query, keys and values, and then the operands that its attributes announce";
  }
  const Types types = Types::of(attributes, operands);
  for (const auto check : {against_heads, against_pages, against_factors}) {
    if (std::string refusal = check(types); !refusal.empty()) return refusal;
  }
  if (!is_half_or_single(result)) return format("the result must be bf16, f16 or f32, not {}", name_of(result));
  return against_settings(attributes);
}

}  // namespace fusemm::ir
