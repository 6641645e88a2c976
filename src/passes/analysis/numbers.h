#pragma once

#include <optional>
#include <vector>

#include "host/scalar.h"
#include "ir/graph.h"

namespace fusemm::passes {

using ir::holds;
using ir::Range;
using ir::range_of;

/// The least range that contains both.
Range hull(const Range& first, const Range& second);

/// Whether converting `from` -> `via` -> `to` is the same as converting `from` -> `to`.
bool can_skip_conversion(DType from, DType via, DType to);

/// Whether an instruction or any of its operands is a float.
bool has_floats(const ir::Graph& graph, const ir::Node& node);

/// Applies a pointwise instruction without floats, or a reduce's combiner, to lists of operands. A list of one repeats.
std::vector<int64_t> apply_to_each(const ir::Graph& graph, const ir::Node& node,
                                   const std::vector<std::vector<int64_t>>& operands);

/// The one value of all the tensor's elements, if they have the same bits.
std::optional<host::Scalar> uniform_value(const Tensor& tensor);

/// A node without operands that holds one scalar.
ir::Node scalar_constant(DType dtype, host::Scalar value);

}  // namespace fusemm::passes
