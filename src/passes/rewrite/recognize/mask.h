#pragma once

#include <set>

#include "passes/rewrite/recognize/affine.h"

namespace fusemm::passes {

/// The conditions under which a line sees a key.
struct Mask {
  int64_t keys = 0;
  std::set<Affine> margins;                   ///< None may be negative.
  std::set<std::pair<Place, bool>> of_lines;  ///< Predicates that are the same for every key, and what they must be.
  int predicates = 0;                         ///< How many separate masks it is made of.
  bool is_finite = false;  ///< Whether one of them hides keys with a finite score, and not with -inf.

  /// Keeps only the keys at which a predicate is `wanted`. False if that is no such condition.
  bool require(Tracer& tracer, const Place& predicate, bool wanted);
  /// Whether the other one does the same to each line that this one does not hide as a whole.
  bool agrees_with(const Mask& other) const;
};

}  // namespace fusemm::passes
