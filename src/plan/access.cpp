#include "plan/access.h"

#include <algorithm>
#include <numeric>

namespace fusemm::plan {

int64_t Access::offset(const Point& point) const {
  int64_t sum = base;
  for (const Term& term : terms) {
    const int64_t index = point[term.axis] / term.divisor;
    sum += (term.modulus == 0 ? index : index % term.modulus) * term.stride;
  }
  return sum;
}

Axes Access::axes() const {
  Axes used = 0;
  for (const Term& term : terms) used |= bit(term.axis);
  return used;
}

std::optional<int64_t> Access::stride(Axis axis) const {
  int64_t sum = 0;
  for (const Term& term : terms) {
    if (term.axis != axis) continue;
    if (term.divisor != 1 || term.modulus != 0) return std::nullopt;
    sum += term.stride;
  }
  return sum;
}

int64_t Access::block(Axis axis) const {
  int64_t length = 0;
  for (const Term& term : terms) {
    if (term.axis == axis) length = std::gcd(length, term.divisor);
  }
  return length;
}

int Access::vector_width(Axis axis, int64_t alignment, int most) const {
  const auto fits = [&](int width) {
    const auto runs_along = [&](const Term& term) {
      return term.axis == axis && term.divisor == 1 && term.stride == 1 && term.modulus % width == 0;
    };
    const auto keeps_runs = [&](const Term& term) {
      return runs_along(term) || (term.stride % width == 0 && (term.axis != axis || term.divisor % width == 0));
    };
    return base % width == 0 && alignment % ir::bytes_of(dtype, width) == 0 &&
           std::ranges::count_if(terms, runs_along) == 1 && std::ranges::all_of(terms, keeps_runs);
  };
  int width = most;
  while (width > 1 && !fits(width)) width /= 2;
  return width;
}

}  // namespace fusemm::plan
