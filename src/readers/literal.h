#pragma once

#include "fusemm/tensor.h"
#include "readers/scanner.h"

namespace fusemm::readers {

/// What stands between the parentheses of HLO's `constant`: a number, or numbers in nested braces.
Tensor read_hlo_literal(Scanner& scanner, const TensorType& type);

/// MLIR's `dense<...>`. One that fills the tensor with a single value is returned as a scalar.
Tensor read_dense_literal(Scanner& scanner, const TensorType& type);

}  // namespace fusemm::readers
