#pragma once

#include <string>

#include "ir/graph.h"

namespace fusemm::ir {

/// HLO text that reads back as the same graph. Names are changed only to make them legal and unique.
std::string to_hlo(const Graph& graph);

}  // namespace fusemm::ir
