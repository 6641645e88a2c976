#pragma once

#include <string>
#include <vector>

#include "fusemm/graph.h"

namespace fusemm::cli {

/// The same on every run. Floats are normal, but those that may be scales are kept between 0.5 and 1.5.
std::vector<Tensor> random_inputs(const Graph& graph);

/// The tensors arg0, arg1, ... of a safetensors file, which must hold exactly the graph's parameters.
std::vector<Tensor> read_inputs(const std::string& path, const Graph& graph);

}  // namespace fusemm::cli
