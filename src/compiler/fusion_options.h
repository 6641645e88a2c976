#pragma once

#include <vector>

#include "compiler/platform.h"
#include "passes/fusion/options.h"
#include "plan/family.h"

namespace fusemm::compiler {

/// The families that fusion plans for: those of the first back end that may run matmuls. One that `kernel_prefix`
/// forces comes first, so that it is tested on its own layouts.
std::vector<plan::Family> families_for(const Platform& platform, std::string_view kernel_prefix);

/// The layouts and limits of those families, as fusion takes them. The first one that has a say decides.
passes::FuseOptions fusion_options(const Platform& platform, const Options& options);
/// The same with every back end that `target` has.
passes::FuseOptions fusion_options(const plan::Target& target, const Options& options);

}  // namespace fusemm::compiler
