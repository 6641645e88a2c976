#pragma once

#include <cstdint>

#include "ir/graph.h"
#include "tests/support/reference.h"

// Function arguments are evaluated in no fixed order, so no expression in a generator draws twice. A seed is then the
// same graph under every compiler.
namespace fusemm::test {

/// The variants of a form differ in their token counts and their inputs, so they can mostly share their kernels.
struct Draw {
  std::uint64_t form = 0, variant = form;
  bool may_be_large = false;  ///< Up to a second of the reference's time.
};

/// A small graph of matmuls, dequantizations, reductions, arithmetic and data movement, in any types and layouts.
ir::Graph random_graph(std::uint64_t seed);

/// One matmul with an epilogue, in a format that models use. Unlike `random_graph`, most suit the tuned kernels.
Case random_layer(const Draw& draw);

/// A few tokens through matmuls, norms, slices and scatters, in the sizes at which maps merge into the matmuls.
Case random_flow(const Draw& draw);

}  // namespace fusemm::test
