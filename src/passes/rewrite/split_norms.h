#pragma once

#include "ir/graph.h"

namespace fusemm::passes {

/// Splits each RMSNorm that stands between two matmuls of up to `most_tokens`, so that it needs no pass of its own. The
/// first then writes x * gain and the sums of squares of runs of x. The second adds those up, and scales its rows.
ir::Graph split_norms(const ir::Graph& graph, int64_t most_tokens);

}  // namespace fusemm::passes
