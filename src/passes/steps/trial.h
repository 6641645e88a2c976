#pragma once

#include "passes/steps/dequantization.h"

// A byte has so few values that trying them all tells whether arithmetic on it only takes out a nibble.

namespace fusemm::passes {

/// Whether the piece is a pointwise instruction on integers and predicates.
bool is_integer_arithmetic(const Walker& walker, const Piece& piece);

/// The pieces of which this one may be a function, nearest first.
std::vector<Piece> sources_of(const Walker& walker, Piece piece);

/// The nibbles that `piece` amounts to, if it is a function of `source` alone. That is a byte, or else `given`.
std::optional<Nibbles> try_source(Walker& walker, const Piece& piece, const Piece& source,
                                  const std::optional<Nibbles>& given);

}  // namespace fusemm::passes
