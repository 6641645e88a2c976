#pragma once

#include <string_view>
#include <vector>

#include "backends/native/gemm/sm90/options.h"

namespace fusemm::native::sm90 {

/// Every configuration worth trying. First is the best one whose kernel serves M's bucket; the others follow, quickest
/// first by the cost model.
std::vector<Option> ranked_options(const Problem& problem);

/// By the start of its name, with any raster group and pipeline. Only those near the first option are ranked, and a
/// tuning record may come from another M, or from a release that put another first.
std::optional<Option> option_named(const Problem& problem, std::string_view name);

}  // namespace fusemm::native::sm90
