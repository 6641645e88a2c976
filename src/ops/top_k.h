#pragma once

#include "fusemm/ops.h"

namespace fusemm::ops {

/// For x[..., N] and indices[..., k] in [0, N), each row's elements at that row's indices.
Value take_along_rows(const Value& x, const Value& indices);

}  // namespace fusemm::ops
