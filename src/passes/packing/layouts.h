#pragma once

#include <optional>

#include "passes/analysis/index.h"
#include "plan/fragment_order.h"
#include "plan/plan.h"

// The layouts that kernels want their operands in, and the maps that copy data into them.
namespace fusemm::passes {

/// A layout over (batch, row, depth). It is whole lines of memory, of which its points may leave some elements unused.
struct Arrangement {
  std::vector<plan::Term> terms;
  int64_t lines = 1, line_length = 1;
};

/// The extent without the axes along which an access only repeats.
Point distinct_extent(const plan::Access& access, Point extent);

/// Rows that are contiguous along the depth and start at multiples of 16 bytes.
Arrangement k_major(DType dtype, const Point& extent);

/// The order for a matmul's 4-bit weights, if the tuned kernels can take them. It does not depend on M or on where
/// `a` is.
std::optional<plan::FragmentOrder> fragment_order_for(const plan::Matmul& matmul, const plan::Operand& weights);
Arrangement arrangement_of(const plan::FragmentOrder& order);
/// For a scale, zero point or offset of those codes: [batch][group][row], with each group at a multiple of 16 bytes.
Arrangement by_groups(const plan::Access& values, const plan::FragmentOrder& order);

/// A map that copies each point of `extent` from one access to another. Batches become rows.
plan::Map copying(const plan::Access& from, const plan::Access& to, const Point& extent);

/// A map that walks a buffer in order and fetches each element, so that it writes whole words however they are
/// shuffled. The unused elements repeat the nearest point.
plan::Map filling(const plan::Access& from, plan::BufferId to, const Arrangement& arrangement, const Point& extent);

}  // namespace fusemm::passes
