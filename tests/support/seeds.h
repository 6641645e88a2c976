#pragma once

#include <vector>

#include "ir/graph.h"

// What the tests of random graphs share.
namespace fusemm::test {

/// From 0 up to `count`, unless FUSEMM_TEST_SEEDS asks for END, FIRST:END or FIRST:END:STEP.
std::vector<int> seeds(int count);

/// Fusion may skip such an overflow, and then the reference's infinities and NaNs say nothing about the right result.
bool overflows_f16(ir::Graph graph);

}  // namespace fusemm::test
