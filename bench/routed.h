#pragma once

#include <array>

#include "bench/families.h"

// The families that are a whole SwiGLU layer of experts, from a router's logits to the tokens' sums.
namespace fusemm::bench {

struct RoutedForm {
  std::array<int64_t, 2> block{};  ///< The weights that share a scale.
  bool quantizes = false;          ///< Whether both matmuls take E4M3, with a scale for each 1x128.
  bool is_gpt_oss = false;         ///< With biases, interleaved gates and their clamps.
};

/// The tokens, the logits, the codes and scales of both matmuls, and then any biases.
std::vector<Input> routed_inputs(const RoutedForm& form, const Size& size, std::vector<Input> (*dense)(const Size&));

Value routed_output(const RoutedForm& form, const Size& size, std::span<const Value> inputs);

/// The sampled result, by plain loops in double.
Tensor routed_reference(const RoutedForm& form, const Size& size, std::span<const SharedTensor> inputs,
                        const Sample& sample);

}  // namespace fusemm::bench
