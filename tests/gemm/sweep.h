#pragma once

#include <set>
#include <string>
#include <vector>

#include "tests/gemm/layers.h"
#include "tests/support/gpu.h"
#include "tests/support/reference.h"

namespace fusemm::gemm_test {

/// The part of a candidate's name that is compiled into its kernel. The rest is chosen at launch.
std::string variant_of(const std::string& kernel);

/// Layers, each forced onto kernels that are on offer for it. No test names a tile, so tuning breaks none.
class Sweep {
 public:
  /// Takes only the kernels with `option` in their names.
  explicit Sweep(std::string option = "") : option_(std::move(option)) {}

  /// Every variant, with every cluster and split.
  void add_all(const Layer& layer);
  /// Two variants of different kinds, with every cluster and split. Variants take turns from call to call.
  /// Later layers keep the variants of those before where they can, so that they need no compilation.
  void add(const std::vector<Layer>& layers);
  void add(const Layer& layer) { add(std::vector{layer}); }

  const std::vector<test::Case>& cases() const { return cases_; }

  /// Needs no GPU.
  void expect_one_step_of_each_kernel() const;
  void expect_matches_reference() const;

 private:
  void add_variants(const Layer& layer, const std::vector<std::string>& kernels, const std::set<std::string>& variants);

  std::string option_;
  std::vector<test::Case> cases_;
  std::size_t turn_ = 0;
};

}  // namespace fusemm::gemm_test
