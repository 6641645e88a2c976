#pragma once

#include <string>
#include <vector>

#include "fusemm/graph.h"

namespace fusemm::cli {

/// The same on every run. What may be a scale lies between 0.5 and 1.5, and what may be a length is positive.
std::vector<Tensor> random_inputs(const Graph& graph);

/// The tensors arg0, arg1, ... of a safetensors file, which must hold exactly the graph's parameters.
std::vector<Tensor> read_inputs(const std::string& path, const Graph& graph);

}  // namespace fusemm::cli
