#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/native/attention/config.h"

namespace fusemm::native::attention {

/// All that fit the GPU. In batch-invariant mode there is one for each tile, and the best for any batch comes first.
std::vector<Config> configurations(const Task& task);
std::string why_none_fits(const Task& task);

/// The one with this name, if it can run. It need not have the stages or the grid of any of those.
std::optional<Config> configuration_named(const Task& task, std::string_view name);

}  // namespace fusemm::native::attention
