#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"

// The parts of a step that not every back end has.
namespace fusemm::plan {

/// The one block over which an epilogue can reduce.
inline constexpr int64_t kEpilogueBlock = 128;
/// A map's blocks are powers of two up to this, so that one warp can hold a block.
inline constexpr int64_t kLargestMapBlock = 512;

/// The least common multiple of the blocks that are reduced; 0 if none is.
int64_t reduced_block(const Expression& expression);

/// For each value, whether it comes from a block reduction and is the same all over the block.
std::vector<bool> blockwise_values(const Expression& expression);

/// Whether two operands differ only in their accesses' buffers and bases.
bool are_alike(const Operand& first, const Operand& second);

/// For a back end that has one accumulator and no block maximum: why it cannot take the matmul, if that is so.
std::optional<std::string> beyond_plain_epilogue(const Matmul& matmul, std::string_view backend);

}  // namespace fusemm::plan
