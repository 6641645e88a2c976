#pragma once

#include <optional>
#include <span>
#include <vector>

#include "fusemm/graph.h"
#include "ir/graph.h"

namespace fusemm::readers {

/// XLA spells argmax and argmin as one reduction of numbers and their indices. If this is such, gives its two results.
/// `region` has the parameters (number, index, number, index), from which it computes the two `combined`.
std::optional<std::vector<Value>> lower_arg_reduction(std::span<const Value> operands, const ir::Dims& dimensions,
                                                      const ir::Graph& region, std::span<const ir::NodeId> combined);

}  // namespace fusemm::readers
