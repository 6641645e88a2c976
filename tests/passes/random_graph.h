#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace fusemm::test {

/// A small graph of matmuls, dequantizations, reductions, arithmetic and data movement, in any types and layouts.
ir::Graph random_graph(std::uint64_t seed);

}  // namespace fusemm::test
