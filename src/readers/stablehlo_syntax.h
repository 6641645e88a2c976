#pragma once

#include "readers/module.h"

// The types and attributes of StableHLO text.

namespace fusemm::readers {

Type read_mlir_type(Scanner& scanner, int depth = 0);

/// Reads the value of attribute `key`, in its pretty or its generic form, into `target` under HLO's name for it.
/// Passes over one that does not bear on the result.
void read_mlir_attribute(Scanner& scanner, std::string_view key, Instruction& target, int depth = 0);
/// The same for each of {key = value, ...}, or of <key = value, ...>.
void read_mlir_dictionary(Scanner& scanner, Instruction& target, int depth = 0);

/// Passes over `dense<...>` and returns a scanner at its start, since it can only be read once its type is known.
Scanner defer_dense_literal(Scanner& scanner);

}  // namespace fusemm::readers
