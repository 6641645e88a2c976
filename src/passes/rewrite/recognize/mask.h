#pragma once

#include <map>

#include "passes/rewrite/recognize/tracer.h"

namespace fusemm::passes {

/// An integer: a part that positions alone give, and multiples of elements that are the same for every key.
struct Affine {
  Index fixed;
  std::map<Place, int64_t> terms;

  Affine plus(const Affine& other, int64_t times) const;
  bool operator==(const Affine&) const = default;
};

/// The keys that a line sees: from `begin` up to before `end`, where there are such bounds.
struct Mask {
  int64_t keys = 0;
  std::optional<Affine> begin, end;
  int predicates = 0;      ///< How many separate masks it is made of.
  bool is_finite = false;  ///< Whether one of them hides keys with a finite score, and not with -inf.

  /// Keeps only the keys at which a predicate is `wanted`. False if those are no such range.
  bool require(Tracer& tracer, const Place& predicate, bool wanted);
  bool operator==(const Mask&) const = default;
};

}  // namespace fusemm::passes
