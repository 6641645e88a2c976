#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fusemm/graph.h"
#include "fusemm/options.h"
#include "fusemm/tensor.h"

namespace fusemm::test {

struct Case {
  std::string name;
  Graph graph;
  Options options;
  std::vector<Tensor> inputs;  ///< Random if there are none.
  std::optional<int> most_steps;
  std::string reference_key;  ///< Unless it is empty, cases that agree in it have one graph and inputs, and share a
                              ///< reference's run.
  /// If the program can take fewer tokens, such a run must give the same bits in its rows and leave the others be.
  bool tries_fewer_tokens = false;
};

/// Compiles and runs a graph, and fails the test unless
/// - every element is within the bounds of `expected_results`;
/// - nothing is written outside the outputs' elements, the workspace and the state, and the state is zero afterwards;
/// - a second run gives the same bits.
/// Outputs, workspace, padding, and constants once they are packed, hold garbage. Tuning records are not used.
void expect_matches_reference(const Graph& graph, const Options& options = {}, std::vector<Tensor> inputs = {});

/// The same for many cases, compiled and evaluated on all cores. Only the runs themselves take turns.
void expect_all_match_reference(const std::vector<Case>& cases);

}  // namespace fusemm::test
