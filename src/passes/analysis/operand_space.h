#pragma once

#include <array>

#include "passes/analysis/index.h"

namespace fusemm::passes {

/// The dimensions of one operand of a matmul, by the axis that they make up.
std::array<Dims, 3> operand_dimensions(const ir::Graph& graph, const ir::Node& dot, int side);

/// An operand over (batch, row, k). An empty one has no index.
struct OperandSpace {
  Point extent{};
  Index index;
};
OperandSpace operand_space(const Shape& shape, const std::array<Dims, 3>& dimensions);

}  // namespace fusemm::passes
