#pragma once

#include <string>

#include "ir/attention.h"

namespace fusemm::native::attention {

/// Tensor cores take this many keys or dimensions at a time, so heads and pages are multiples of it.
inline constexpr int kGrain = 16;
/// The most units of keys that the start and the end of a sequence may count as.
inline constexpr int kMostOverhead = 31;

/// Why no kernel takes these sizes, on any GPU; empty if one does.
std::string refusal_of(const ir::AttentionSizes& sizes, int64_t score_factors);

}  // namespace fusemm::native::attention
