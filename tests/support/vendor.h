#pragma once

#include <functional>
#include <string>

#include "fusemm/graph.h"
#include "fusemm/ops.h"
#include "tests/support/reference.h"

// Small matmuls for the tests of the vendors' back ends.
namespace fusemm::test {

struct MatmulSpec {
  DType a = DType::BF16;
  DType b = DType::BF16;
  DType sum = DType::F32;
  int64_t m = 48, n = 80, k = 128;
  int64_t a_batch = 1, b_batch = 1;
  bool transpose_a = false, transpose_b = true;
  Precision precision = Precision::Precise;
  Layout a_layout, result_layout;

  std::string name() const;
};

/// What follows the matmul. It may add parameters and further outputs to the graph.
using Epilogue = std::function<Value(Graph&, const Value&)>;

Graph graph_of(const MatmulSpec& matmul, const Epilogue& epilogue = {});

/// The kernel that `backend` offers for the graph's last matmul on an H100, or else the error that says why not.
std::string offer_of(const std::string& backend, const Graph& graph, const std::string& target = "sm_90");

Case forced_case(const std::string& backend, const std::string& name, const Graph& graph);

/// The same case, with NaN as the first element of its first input.
Case with_nan(Case each);

/// Expects that `backend` gets a bare matmul when it is forced, and none when it competes, both for this reason.
void expect_epilogue_left_to_a_map(const std::string& backend, const Graph& graph, const std::string& reason);

/// Runs a graph whose first result is an f32 maximum from a CUDA graph and from fresh threads, and expects
/// the bits of a plain run each time. The first launch is the captured one, and the maximum starts out too large.
void expect_runs_anywhere(const std::string& backend, const Graph& graph);

}  // namespace fusemm::test
