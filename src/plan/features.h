#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"

// The parts of a step that not every back end has.
namespace fusemm::plan {

/// The columns that share a scale, where an epilogue quantizes by blocks.
inline constexpr int64_t kEpilogueBlock = 128;
/// An epilogue's reach is a power of two from the first to the second.
inline constexpr int64_t kShortestReach = 64, kLongestReach = 256;
/// The most tokens for which one launch is known to beat two.
inline constexpr int64_t kFewTokens = 64;
/// The most rows that so few tokens give their experts.
inline constexpr int64_t kFewChoices = 16 * kFewTokens;
/// A map's blocks are powers of two up to this, so that one warp can hold a block.
inline constexpr int64_t kLargestMapBlock = 512;

/// The least common multiple of the blocks that are reduced; 0 if none is.
int64_t reduced_block(const Expression& expression);

/// The shortest reach that holds so many columns.
int64_t reach_over(int64_t columns);

/// The aligned runs of columns that an epilogue treats together. Its blocks and moves stay within them, and its
/// sections are made of them. 0 if it has none of the three.
int64_t reach_of(const Expression& epilogue);

/// Whether it moves accumulators, or has stores that are shifted or take a section.
bool rearranges(const Expression& epilogue);

/// For each value, whether it comes from a block reduction and is the same all over the block.
std::vector<bool> blockwise_values(const Expression& expression);

/// Whether its tiles need nothing of one another: it has no grid maximum, and does not scatter.
bool is_local(const Map& map);

/// Whether the map could be the matmul's prologue: it works on each token alone, leaves the weights be, and touches
/// nothing that the epilogue writes.
bool can_precede(const Map& map, const Matmul& matmul);

/// Whether the map could be the matmul's `combine`, and so run on each strip of columns as soon as that is written.
bool can_combine(const Map& map, const Matmul& matmul);

/// Where a step writes, in the order in which its parts run.
std::vector<Access> outputs_of(const Step& step);

/// Whether two operands differ only in their accesses' buffers and bases.
bool are_alike(const Operand& first, const Operand& second);

/// For a back end that has one accumulator, no prologue and an elementwise epilogue: why it cannot take the matmul, if
/// that is so.
std::optional<std::string> beyond_plain_epilogue(const Matmul& matmul, std::string_view backend);

}  // namespace fusemm::plan
