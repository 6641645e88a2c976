#include "ir/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "support/text.h"

namespace fusemm::ir {
namespace {

using Types = AttentionOperands<TensorType>;

int64_t requests_of(const Types& types) {
  return types.query_starts ? types.query_starts->shape[0] - 1 : types.query.shape[0];
}

std::string against_params(const AttentionParams& params) {
  const auto fits_f32 = [](double x) { return std::abs(x) <= std::numeric_limits<float>::max(); };
  if (!fits_f32(params.scale)) return format("the scale is {}, but must be finite in f32", params.scale);
  if (!fits_f32(params.soft_cap) || params.soft_cap < 0) {
    return format("the soft cap is {}, but must be positive and finite in f32, or 0 for none", params.soft_cap);
  }
  if (params.window < 0) return format("the window is {}, but must be positive, or 0 for none", params.window);
  return "";
}

std::string against_heads(const Types& types) {
  const Shape &query = types.query.shape, &keys = types.keys.shape, &values = types.values.shape;
  if (query.size() != 4 || keys.size() != 4 || values.size() != 4) {
    return "the query must be [B,T,H,D], the keys [pages,S,Hkv,D] and the values [pages,S,Hkv,Dv]";
  }
  if (types.values.dtype != types.keys.dtype || !std::equal(keys.begin(), keys.end() - 1, values.begin())) {
    return "the keys and the values must have the same type and, but for the head size, the same shape";
  }
  if (!can_attend(types.query.dtype, types.keys.dtype)) {
    return format("the query is {} and the cache {}; each must be bf16, f16 or f8e4m3fn, and not one bf16 and one f16",
                  name_of(types.query.dtype), name_of(types.keys.dtype));
  }
  if (query[3] != keys[3]) return format("the head size is {} in the query, but {} in the cache", query[3], keys[3]);
  if (keys[3] == 0 || values[3] == 0) return "a head must have at least one element";
  if (query[1] == 0 && !types.query_starts) return "a request must have at least one query token";
  if (query[2] == 0 || keys[2] == 0 || query[2] % keys[2] != 0) {
    return format("there are {} query heads and {} KV heads; each KV head must have the same number, and at least 1",
                  query[2], keys[2]);
  }
  return "";
}

std::string against_packing(const Types& types) {
  const std::optional<TensorType>& starts = types.query_starts;
  if (!starts) return "";
  if (starts->dtype != DType::S32 || starts->shape.size() != 1 || starts->shape[0] == 0) {
    return format("the query starts are {}, but must be s32[B+1]", to_string(*starts));
  }
  return types.query.shape[0] == 1 ? "" : "with query starts, the query must be [1,N,H,D]";
}

std::string against_pages(const Types& types) {
  const int64_t requests = requests_of(types);
  const TensorType expected{DType::S32, {requests}};
  for (const auto& [role, type] : {std::pair("lengths", types.lengths), std::pair("starts", types.starts)}) {
    if (type && type != expected)
      return format("the {} are {}, but must be {}", role, to_string(*type), to_string(expected));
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
  if (pages_per_request > 0 && types.keys.shape[1] > INT32_MAX / pages_per_request) {
    return "a request has room for more keys than an s32 can count";
  }
  return "";
}

std::string against_factors(const Types& types) {
  for (const auto* factors : {&types.score_factors, &types.value_factors}) {
    const Shape shape{factors == &types.score_factors ? requests_of(types) : types.query.shape[0], types.keys.shape[2]};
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
  const std::array indices{attributes.has_lengths, attributes.has_starts, attributes.has_page_table,
                           attributes.packed_tokens != 0};
  const int64_t factors = std::ssize(operands) - 3 - std::ranges::count(indices, true);
  if (attributes.score_factors < 0 || factors < attributes.score_factors) {
    return "it takes a query, keys and values, and then the operands that its attributes announce";
  }
  if (attributes.packed_tokens < 0 || attributes.packed_tokens > INT32_MAX) {
    return format("a request may have {} tokens, but that must be a positive s32", attributes.packed_tokens);
  }
  const Types types = Types::of(attributes, operands);
  for (const auto check : {against_heads, against_packing, against_pages, against_factors}) {
    if (std::string refusal = check(types); !refusal.empty()) return refusal;
  }
  if (!is_half_or_single(result)) return format("the result must be bf16, f16 or f32, not {}", name_of(result));
  return against_params(attributes.params);
}

AttentionSizes attention_sizes(const AttentionAttributes& attributes, std::span<const TensorType> operands) {
  const Types types = Types::of(attributes, operands);
  const Shape &query = types.query.shape, &cache = types.values.shape;
  return {.requests = requests_of(types),
          .tokens = types.query_starts ? attributes.packed_tokens : query[1],
          .kv_heads = cache[2],
          .group = query[2] / cache[2],
          .qk_size = query[3],
          .v_size = cache[3],
          .pages = cache[0],
          .page_size = cache[1],
          .pages_per_request = types.page_table ? types.page_table->shape[1] : 1,
          .packed = types.query_starts ? std::optional(query[1]) : std::nullopt};
}

AttentionSizes attention_sizes(const Graph& graph, const Node& attention) {
  std::vector<TensorType> types;
  for (const NodeId operand : attention.operands) types.push_back(graph[operand].type);
  return attention_sizes(attention.get<AttentionAttributes>(), types);
}

}  // namespace fusemm::ir
