#pragma once

#include <string>
#include <vector>

#include "fusemm/evaluate.h"
#include "fusemm/graph.h"
#include "ir/public.h"
#include "tests/support/tensors.h"

namespace fusemm::test {

using Results = std::vector<std::vector<double>>;

/// The results of a program without parameters.
inline Results results_of(const std::string& text) {
  Results results;
  for (const Tensor& tensor : evaluate(Graph::parse(text), {})) results.push_back(values_of(tensor));
  return results;
}

inline std::string parse_error(const std::string& text) {
  return error_of([&] { Graph::parse(text, "p"); });
}

inline Precision precision_of_result(const std::string& text) {
  const Graph graph = Graph::parse(text);
  return ir_of(graph)[ir_of(graph).results()[0].node].get<ir::DotAttributes>().precision;
}

}  // namespace fusemm::test
