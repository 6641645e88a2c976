#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "fusemm/tensor.h"
#include "fusemm/types.h"

namespace fusemm {

class Graph;

/// The reference. It runs a graph on the host, one operation at a time, with nothing fused and no rounding skipped.
/// Products and sums of floats are accumulated in double. Layouts play no part.
std::vector<Tensor> evaluate(const Graph& graph, std::span<const Tensor> inputs);

/// How far a tensor is from the one expected.
struct Comparison {
  /// |got - want| / |want| in the Euclidean norm, over the elements that are finite in both.
  double relative_error = 0;
  /// The largest |got - want| / (|want| + the root mean square of want) of any such element.
  double worst_error = 0;
  /// The places where the two differ and one of them is NaN or infinite.
  std::int64_t mismatched_non_finites = 0;

  /// The row-major position of the first of those places, or else of the worst error. -1 if nothing differs.
  std::int64_t worst_index = -1;
  double worst_got = 0;
  double worst_want = 0;

  /// Whether the non-finites match, `relative_error` is at most `tolerance` and `worst_error` at most six times it.
  bool within(double tolerance) const;
};

/// Throws an Error if the types differ.
Comparison compare(const Tensor& got, const Tensor& want);

/// One line for people.
std::string to_string(const Comparison& comparison);

/// A tolerance for a result of this type that leaves room for what fusion may do, such as skipping a rounding to BF16
/// on the way. It is 0 for S32, S64 and Pred.
double default_tolerance(DType dtype);

}  // namespace fusemm
