#pragma once

#include "backends/cudnn/graph.h"

namespace fusemm::cudnn {

/// Throws unless this build has cuDNN's headers and the library can be loaded. Needs no GPU.
void check_available();

/// Builds the first plan that can be built, among those that cuDNN's heuristics rank at `rank` or later, counting
/// from 0. That compiles a kernel, in a second or two. Throws if there is none.
plan::Launcher load(const Graph& graph, int rank, int64_t scratch_bytes);

}  // namespace fusemm::cudnn
