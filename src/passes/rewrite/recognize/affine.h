#pragma once

#include <map>

#include "passes/rewrite/recognize/tracer.h"

namespace fusemm::passes {

/// An integer: a part that lines and keys alone give, and multiples of elements.
struct Affine {
  Index fixed;
  std::map<Place, int64_t> terms;

  Affine plus(const Affine& other, int64_t times) const;
  Affine plus(int64_t number) const { return {fixed + number, terms}; }
  bool is_constant() const { return terms.empty() && fixed.is_constant(); }
  bool varies_with_key() const;
  /// Whether that is so whatever the elements are.
  bool is_at_least(const Affine& other) const;
  auto operator<=>(const Affine&) const = default;
};

Affine affine_of(Tracer& tracer, const Place& start);

/// Of a comparison of integers: what is non-negative exactly where the comparison is `wanted`.
std::optional<Affine> margin_of(Tracer& tracer, const Place& predicate, bool wanted);

}  // namespace fusemm::passes
