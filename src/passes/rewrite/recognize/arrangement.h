#pragma once

#include <optional>

#include "passes/analysis/index.h"

namespace fusemm::passes {

/// The dimensions of a tensor, outermost first, each a digit of a variable. Their strides are 1.
using Digits = std::vector<Digit>;

int64_t count_of(const Digits& digits);

/// The variables at each row-major position of such a tensor, which is variable 0. Digits that it lacks are 0.
Frame frame_over(const Digits& digits);

/// A reshape to `whole`, a `slice` of that, a reshape to `pieces`, a transpose by `order`, and a broadcast to `spread`
/// that puts them at `places`.
struct Rearrangement {
  Shape whole;
  ir::SliceAttributes slice;
  Shape pieces;
  Dims order;
  Shape spread;
  Dims places;
};

/// How to get, at each point of `digits`, the element `index` of a tensor with so many `elements`. Empty if the index
/// depends on any other digit.
std::optional<Rearrangement> arrange(const Index& index, int64_t elements, const Digits& digits);

}  // namespace fusemm::passes
