#pragma once

#include <optional>
#include <span>

#include "plan/plan.h"

namespace fusemm::passes {

/// The matmul's epilogue, with the stores of a map that reads its results. Each store must work on one section of the
/// columns, and each of its points must need only results that lie within the epilogue's reach. RoPE does, and so does
/// the norm of a head. The caller sees to it that nothing between the two steps minds the move.
std::optional<plan::Expression> absorb(const plan::Matmul& matmul, const plan::Map& map,
                                       std::span<const plan::Buffer> buffers);

}  // namespace fusemm::passes
