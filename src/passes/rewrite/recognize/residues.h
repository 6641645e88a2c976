#pragma once

#include "passes/rewrite/recognize/affine.h"

namespace fusemm::passes {

/// An integer that has multiples of x mod m beside its affine part, for one m.
struct Residues {
  Affine affine;
  std::map<Affine, int64_t> residues;  ///< By x. Each lies in [0, m). An x that depends on the key falls with it.
};

/// Takes apart the terms that wrap around at `modulus`: remainders and quotients as JAX rounds them down, masks of low
/// bits, and selects that add the modulus. Empty if a remainder is left whose sign is not known.
std::optional<Residues> residues_of(Tracer& tracer, const Affine& value, int64_t modulus);

}  // namespace fusemm::passes
