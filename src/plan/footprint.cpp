#include "plan/footprint.h"

#include <algorithm>

namespace fusemm::plan {
namespace {

std::vector<Term> terms_along(const Access& access, Axis axis) {
  std::vector<Term> terms = access.terms;
  std::erase_if(terms, [&](const Term& term) { return term.axis != axis; });
  return terms;
}

// Whether each term steps over all the finer ones.
bool is_nested(const Access& access, const Point& extent) {
  std::vector<Term> terms = access.terms;
  std::ranges::sort(terms, {}, [](const Term& term) { return std::abs(term.stride); });
  int64_t reach = 0;
  for (const Term& term : terms) {
    if (std::abs(term.stride) <= reach) return false;
    reach += std::abs(term.stride) * (count_of(term, extent[term.axis]) - 1);
  }
  return true;
}

bool collides_near_origin(const Access& access, Point extent) {
  constexpr int64_t kSearched = 64;
  for (int64_t& size : extent) size = std::min(size, kSearched);
  std::vector<int64_t> offsets;
  for (int64_t i = 0; i < extent[Batch] * extent[Row] * extent[Column]; ++i) {
    const int64_t row = i / extent[Column];
    offsets.push_back(access.offset({row / extent[Row], row % extent[Row], i % extent[Column]}));
  }
  std::ranges::sort(offsets);
  return std::ranges::adjacent_find(offsets) != offsets.end();
}

}  // namespace

int64_t count_of(const Term& term, int64_t size) {
  const int64_t steps = ceil_div(size, term.divisor);
  return term.modulus == 0 ? steps : std::min(steps, term.modulus);
}

int64_t distinct_along(const Access& access, Axis axis, int64_t size) {
  int64_t count = std::min<int64_t>(size, 1);
  for (const Term& term : access.terms) {
    if (term.axis == axis) count = std::min(size, count * count_of(term, size));
  }
  return count;
}

OffsetRange bounding_range(const Access& access, const Point& extent) {
  OffsetRange range{access.base, access.base};
  for (const Term& term : access.terms) {
    (term.stride < 0 ? range.lowest : range.highest) += term.stride * (count_of(term, extent[term.axis]) - 1);
  }
  return range;
}

OffsetRange exact_range(const Access& access, const Point& extent) {
  OffsetRange range{access.base, access.base};
  for (const Axis axis : kAxes) {
    const Access along{.terms = terms_along(access, axis)};
    OffsetRange part = along.terms.size() > 1 ? OffsetRange{} : bounding_range(along, extent);
    for (Point point{}; along.terms.size() > 1 && point[axis] < extent[axis]; ++point[axis]) {
      const int64_t offset = along.offset(point);
      part = {std::min(part.lowest, offset), std::max(part.highest, offset)};
    }
    range = {range.lowest + part.lowest, range.highest + part.highest};
  }
  return range;
}

bool collides(const Access& access, const Point& extent) {
  const auto merges_points = [&](Axis axis) { return distinct_along(access, axis, extent[axis]) < extent[axis]; };
  return std::ranges::any_of(kAxes, merges_points) ||
         (!is_nested(access, extent) && collides_near_origin(access, extent));
}

Point restricted(Point extent, Axes axes) {
  for (const Axis axis : kAxes) {
    if ((axes & bit(axis)) == 0) extent[axis] = 1;
  }
  return extent;
}

std::optional<Access> by_blocks(Access access, Axis axis, int64_t block) {
  if (access.block(axis) % block != 0) return std::nullopt;
  for (Term& term : access.terms) term.divisor /= term.axis == axis ? block : 1;
  return access;
}

}  // namespace fusemm::plan
