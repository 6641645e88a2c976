#pragma once

#include <optional>
#include <span>
#include <vector>

#include "fusemm/evaluate.h"
#include "ir/graph.h"

namespace fusemm::eval {

struct Verdict {
  Comparison comparison;  ///< With the reference.
  double tolerance = 0;
  /// Whether it is beyond the tolerance only because the graph magnifies roundings to 16 bits, which fusion may skip.
  bool is_excused = false;

  bool holds() const { return is_excused || comparison.within(tolerance); }
};

/// Judges a program's results by the reference. The graph and the inputs must outlive it.
class Checker {
 public:
  Checker(const ir::Graph& graph, std::span<const Tensor> inputs);

  /// One verdict for each result. Elements that are unspecified always pass.
  std::vector<Verdict> judge(std::vector<Tensor> results);

 private:
  bool is_as_exact_as_the_reference(const Tensor& result, std::size_t index, double tolerance);

  const ir::Graph& graph_;
  std::span<const Tensor> inputs_;
  std::vector<Tensor> expected_;
  std::optional<std::vector<Tensor>> unrounded_;  // Computed only once a result fails.
};

}  // namespace fusemm::eval
