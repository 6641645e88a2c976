#pragma once

#include "compiler/platform.h"
#include "compiler/tuning/autotuner.h"
#include "fusemm/tune.h"
#include "ir/graph.h"

namespace fusemm::compiler {

/// `tune`, for any back ends and any clock.
TuningReport tune_on(Platform platform, const Timer& timer, const ir::Graph& graph, Options options,
                     const TuneOptions& tune_options);

}  // namespace fusemm::compiler
