#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "fusemm/graph.h"
#include "fusemm/tensor.h"

namespace fusemm::test {

Tensor tensor_of(const TensorType& type, const std::vector<double>& values);
std::vector<double> values_of(const Tensor& tensor);

/// Uniform in [low, high] before it is rounded to the type.
Tensor uniform(const TensorType& type, std::uint64_t seed, double low, double high);

/// `Tensor::random` for each parameter.
std::vector<Tensor> random_inputs(const Graph& graph, std::uint64_t seed = 0);

/// The message of the Error that `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);

}  // namespace fusemm::test
