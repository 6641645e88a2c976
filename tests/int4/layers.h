#pragma once

#include <optional>

#include "tests/support/reference.h"

namespace fusemm::test {

/// A `linear` layer. Its parameters are x, the codes and the scale, then those of the rest that it has, in this order.
struct Layer {
  int64_t m = 5, n = 136, k = 512, group = 128;
  DType x = DType::BF16, codes = DType::S4, scale = DType::BF16;
  std::optional<DType> zero, offset;
  bool ordered = false;
  bool epilogue = false;    ///< A bias, a scale for each token and an activation.
  bool transposed = false;  ///< The weights' parts lie in memory with N innermost.
  int64_t x_stride = 0;
};

/// With every part of the weights constant, and a true permutation for the order.
Case case_of(const Layer& layer);

/// Layers of every kind that the tuned kernels take, at few tokens and at many.
std::vector<Case> tuned_cases();
/// Layers that only the portable kernel takes.
std::vector<Case> portable_cases();

}  // namespace fusemm::test
