#include "plan/attention.h"

#include <algorithm>

namespace fusemm::plan {

int64_t Attention::reach() const {
  return params.window == 0 || params.window > capacity() - tokens ? capacity() : params.window + tokens - 1;
}

std::optional<HeadStrides> head_strides(const Access& access, int64_t heads) {
  const auto is_regular = [&](const Term& term) {
    if (term.axis != Row) return term.divisor == 1 && term.modulus == 0;
    if (term.divisor == 1) return term.modulus == 0 || term.modulus == heads;
    return term.divisor == heads && term.modulus == 0;
  };
  if (!std::ranges::all_of(access.terms, is_regular)) return std::nullopt;
  const auto to = [&](const Point& point) { return access.offset(point) - access.base; };
  return HeadStrides{to({1, 0, 0}), to({0, heads, 0}), heads == 1 ? 0 : to({0, 1, 0}), to({0, 0, 1})};
}

bool is_aligned_cache(const Access& access, int64_t kv_heads, int64_t head_size, int64_t alignment) {
  constexpr int64_t kBytes = 16;
  const int64_t unit = ir::bytes_of(access.dtype, head_size) % kBytes == 0 ? kBytes : 1;
  const auto is_aligned = [&](int64_t elements) {
    return elements >= 0 && ir::bytes_of(access.dtype, elements) % unit == 0;
  };
  const std::optional<HeadStrides> strides = head_strides(access, kv_heads);
  return strides && (strides->dimension == 1 || head_size == 1) && alignment % unit == 0 &&
         std::ranges::all_of(std::array{access.base, strides->batch, strides->token, strides->head}, is_aligned);
}

}  // namespace fusemm::plan
