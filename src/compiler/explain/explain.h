#pragma once

#include "compiler/lowering.h"
#include "fusemm/explain.h"

namespace fusemm::compiler {

/// Describes each job's present best candidate.
Explanation explanation_of(const Lowering& lowering);

}  // namespace fusemm::compiler
