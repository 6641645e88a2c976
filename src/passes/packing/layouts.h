#pragma once

#include "passes/analysis/index.h"
#include "plan/packing.h"

// The maps that copy operands into the layouts that kernels ask for.
namespace fusemm::passes {

using plan::Arrangement;

/// Rows that are contiguous along K and start at multiples of 16 bytes.
Arrangement k_major(DType dtype, const Point& extent);

/// A map that copies each point of `extent` from one access to another. Batches become rows.
plan::Map copying(const plan::Access& from, const plan::Access& to, const Point& extent);

/// A map that walks a buffer in order and fetches each element, so that it writes whole words however they are
/// shuffled. The unused elements repeat the nearest point.
plan::Map filling(const plan::Access& from, plan::BufferId to, const Arrangement& arrangement, const Point& extent);

}  // namespace fusemm::passes
