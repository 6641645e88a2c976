#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "plan/weight_format.h"

// The layouts that kernels ask for, as data.
namespace fusemm::plan {

/// A layout over (batch, row, k). It is whole lines of memory, of which its points may leave some elements unused.
struct Arrangement {
  std::vector<Term> terms;
  int64_t lines = 1, line_length = 1;
  std::string_view name;  ///< For `explain`, which says that a weight "is packed" so.
};

/// A layout for each part of a weight. A factor without one stays as it is.
struct Packing {
  Arrangement codes;
  std::optional<Arrangement> scale, zero, offset;
};

/// All that a packing may depend on. M and the epilogue are left out, so that one packed copy serves every program.
/// A paired B is two weights, each packed alone.
struct WeightUse {
  WeightFormat weights, activations;
  DType compute = DType::F32;
  int64_t batch = 1;  ///< 1 if all batches share the weights.
  int64_t n = 1, k = 1;
};

WeightUse use_of(const Matmul& matmul, const Operand& weights);

/// [batch][group][row] for a factor, with each group at a multiple of 16 bytes.
Arrangement group_major(const Factor& factor, const WeightUse& use);

/// For tensor cores that read 8-bit operands only K-major: whether it repays a step to transpose this one.
bool repays_transposing(const Matmul& matmul, const Access& data);

}  // namespace fusemm::plan
