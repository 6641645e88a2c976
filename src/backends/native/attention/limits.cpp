#include "backends/native/attention/limits.h"

#include "kernels/attention/problem.cuh"
#include "support/text.h"

namespace fusemm::native::attention {

std::string refusal_of(const ir::AttentionSizes& a, int64_t score_factors) {
  constexpr int64_t kMostTokens = 16, kMostKeySize = 576, kMostValueSize = 512;
  if (a.tokens > kMostTokens)
    return format("a request has {} query tokens, but the kernels take at most {}", a.tokens, kMostTokens);
  for (const auto& [role, size, most] :
       {std::tuple("keys", a.qk_size, kMostKeySize), std::tuple("values", a.v_size, kMostValueSize)}) {
    if (size % kGrain != 0 || size > most) {
      return format("the {}' head size is {}, but the kernels take multiples of {} up to {}", role, size, kGrain, most);
    }
  }
  if (a.pages_per_request > 1 && a.page_size % kGrain != 0) {
    return format("a page has {} keys, but the kernels take multiples of {}", a.page_size, kGrain);
  }
  if (score_factors > device::attention::kMostFactors) {
    return format("the scores have {} scales, but the kernels take at most {}", score_factors,
                  device::attention::kMostFactors);
  }
  constexpr int64_t kMostKeys = 1 << 29;
  constexpr double kMostUnits = 1 << 30;
  // The least tile has 8 rows, and padding adds no more units than there are blocks.
  const double units = static_cast<double>(a.requests * a.kv_heads) *
                       static_cast<double>(ceil_div(a.tokens * a.group, 8)) *
                       (static_cast<double>(a.capacity()) / kGrain + 1 + kMostOverhead);
  if (a.capacity() > kMostKeys || a.pages > INT32_MAX || units > kMostUnits) {
    return "the requests have room for too many keys to count in 32 bits; split the batch";
  }
  if (a.packed.value_or(a.tokens) > kMostKeys / a.heads()) return "the query has too many heads to count in 32 bits";
  return "";
}

}  // namespace fusemm::native::attention
