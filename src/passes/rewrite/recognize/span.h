#pragma once

#include "passes/rewrite/recognize/mask.h"

namespace fusemm::passes {

/// The positions that a line sees: from the greatest of the starts up to before the least of the ends, and of those the
/// window.
struct Span {
  std::vector<Affine> starts, ends;
  int64_t window = 0;  ///< 0 for none.
  /// The key at position i is key i mod the number of keys. There is one end, and only tokens may change its fixed
  /// part.
  bool is_ring = false;
  bool may_be_negative = false;  ///< Whether nothing keeps a line from the positions of a ring below 0.
  bool may_be_empty = true;
};

/// Empty unless the mask's margins leave such a range.
std::optional<Span> span_of(Tracer& tracer, const Mask& mask);

}  // namespace fusemm::passes
