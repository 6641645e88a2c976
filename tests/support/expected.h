#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <span>
#include <vector>

#include "fusemm/graph.h"
#include "fusemm/options.h"
#include "fusemm/tensor.h"

namespace fusemm::test {

/// The reference's tensor, with the least and the greatest value that each element may take instead.
struct Expected {
  struct Bounds {
    Tensor low, high;  ///< F32 or F64. From -inf to inf, NaN is allowed too.
  };

  Tensor value;
  std::optional<Bounds> bounds;  ///< Absent where only the reference's value will do.
};

/// Runs the reference, and carries the errors allowed by docs/reference/numerics.md through it as intervals.
/// A rounding to 8 bits is applied to both ends, so it may be a code off only where the interval holds a boundary.
/// Device::Cpu leaves no room for tensor cores. `fp8_precision` is as in Options.
std::vector<Expected> expected_results(const Graph& graph, std::span<const Tensor> inputs, Device device = Device::Cuda,
                                       std::optional<Precision> fp8_precision = {});

/// Checks every element. A failure says how many are wrong, in which region, and what the first few hold.
testing::AssertionResult matches(const Tensor& got, const Expected& expected);
testing::AssertionResult matches(std::span<const Tensor> got, std::span<const Expected> expected);

}  // namespace fusemm::test
