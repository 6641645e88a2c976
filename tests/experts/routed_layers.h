#pragma once

#include "tests/experts/matmuls.h"
#include "tests/support/seeds.h"

// A whole routed layer, from its router's logits.
namespace fusemm::experts_test {

enum class After : std::uint8_t { Nothing, Residual, SharedExpert, Norm, NextMatmul };

struct RoutedSpec {
  Format format = Format::Bf16;
  int64_t tokens = 1, k = 2, experts = 8, width = 256, inner = 128;
  RouterOptions router;
  bool has_router_bias = false, has_biases = false, is_gated = true, weights_inputs = false, has_map = false;
  After after = After::Nothing;
};

/// The logits are parameter 0, and the tokens parameter 1.
test::Case routed_case(const RoutedSpec& spec, const Options& options);

RoutedSpec random_routed_spec(test::Dice& dice, bool is_large);

}  // namespace fusemm::experts_test
