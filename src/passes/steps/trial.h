#pragma once

#include "passes/steps/dequantization.h"

// A byte has so few values that trying them all tells what a function of it amounts to, however it is spelled.

namespace fusemm::passes {

/// Whether the piece is a pointwise instruction on integers and predicates.
bool is_integer_arithmetic(const Walker& walker, const Piece& piece);

/// The pieces of which this one may be a function, nearest first. They end at the first of 4 bits.
std::vector<Piece> sources_of(const Walker& walker, Piece piece);

/// The fields that `piece` amounts to, if it is a function of `source` alone, which holds the integers `from`.
std::optional<Fields> try_source(Walker& walker, const Piece& piece, const Piece& source, const Fields& from);

}  // namespace fusemm::passes
