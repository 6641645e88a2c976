#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/plan.h"

namespace fusemm::cublaslt {

enum class Activation : std::uint8_t { None, Relu, Gelu };

/// An epilogue in the one form that cuBLASLt has:
///
///     t      = activation(alpha * scales * accumulator + beta * residual + bias)
///     amax   = max |t|
///     result = t * result_scale * result_factor, saturated if it is FP8
struct Menu {
  struct Addend {
    double coefficient = 1;
    plan::Access access;
  };

  double alpha = 1;
  std::vector<plan::Access> scales;
  std::vector<Addend> addends;  ///< The result's layout decides which is the bias and which the residual.
  Activation activation = Activation::None;
  std::optional<plan::Access> amax;
  std::optional<plan::Access> result_scale;
  double result_factor = 1;
  plan::Access result;
};

/// Throws an Error that says what is not on the menu.
Menu match_menu(const plan::Matmul& matmul);

}  // namespace fusemm::cublaslt
