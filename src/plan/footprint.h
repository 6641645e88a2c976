#pragma once

#include "plan/access.h"

// Which elements an access reaches over an extent that has at least one point.
namespace fusemm::plan {

/// How many values a term takes along an axis of this size.
int64_t count_of(const Term& term, int64_t size);
/// At most how many different offsets there are along an axis of this size.
int64_t distinct_along(const Access& access, Axis axis, int64_t size);

struct OffsetRange {
  int64_t lowest = 0, highest = 0;
};

/// Found at once, but may be too wide where an axis has several terms.
OffsetRange bounding_range(const Access& access, const Point& extent);
/// Takes time in proportion to the length of each axis that has several terms.
OffsetRange exact_range(const Access& access, const Point& extent);

/// Whether two points are known to reach one element. Interleaved strides are searched only near the origin.
bool collides(const Access& access, const Point& extent);

/// `extent` with a size of 1 outside `axes`.
Point restricted(Point extent, Axes axes);

/// The access as a function of the number of a block along one axis, if it is the same all over each block.
std::optional<Access> by_blocks(Access access, Axis axis, int64_t block);

}  // namespace fusemm::plan
