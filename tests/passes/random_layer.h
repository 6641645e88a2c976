#pragma once

#include <cstdint>
#include <vector>

#include "fusemm/graph.h"

namespace fusemm::test {

struct RandomLayer {
  Graph graph;
  std::vector<int> constants;
};

/// One matmul with an epilogue, in a format that models use. Unlike `random_graph`, most suit the tuned kernels.
RandomLayer random_layer(std::uint64_t seed);

}  // namespace fusemm::test
