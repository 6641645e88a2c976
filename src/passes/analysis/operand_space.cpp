#include "passes/analysis/operand_space.h"

#include <algorithm>

#include "ir/layout.h"

namespace fusemm::passes {

std::array<Dims, 3> operand_dimensions(const ir::Graph& graph, const ir::Node& dot, int side) {
  const auto& attributes = dot.get<ir::DotAttributes>();
  const Dims& batch = side == 0 ? attributes.lhs_batch : attributes.rhs_batch;
  const Dims& contracting = side == 0 ? attributes.lhs_contracting : attributes.rhs_contracting;
  const int64_t rank = std::ssize(graph[dot.operands[side]].type.shape);
  // The order of the sum is ours to choose, and A's own order keeps its K in one piece.
  Dims order = ir::all_dimensions(std::ssize(contracting));
  std::ranges::sort(order, {}, [&](int64_t i) { return attributes.lhs_contracting[i]; });
  return {batch, ir::other_dimensions(rank, ir::concatenated(batch, contracting)), ir::pick(contracting, order)};
}

OperandSpace operand_space(const Shape& shape, const std::array<Dims, 3>& dimensions) {
  OperandSpace space;
  for (const Axis axis : plan::kAxes) space.extent[axis] = product_of(ir::pick(shape, dimensions[axis]));
  if (product_of(shape) == 0) return space;
  for (const Axis axis : plan::kAxes)
    space.index = space.index + embed(shape, dimensions[axis], frame_of(space.extent)[axis]);
  return space;
}

}  // namespace fusemm::passes
