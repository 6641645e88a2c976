#pragma once

#include <string>
#include <vector>

#include "backends/native/hopper/search.h"
#include "bench/suite.h"
#include "compiler/task.h"

namespace fusemm::bench {

/// One product of a case, with every way in which the Hopper kernels could run it.
struct Product {
  std::string name;  ///< "family,case,step"
  compiler::Task task;
  native::hopper::Problem problem;
  std::vector<native::hopper::Option> options;  ///< As they are offered: the untuned choice is first.
  std::vector<double> counts;                   ///< The rows of each expert.
};

std::vector<Product> products_of(const std::string& suite);

/// Keeps the first `most` options of each product, unless their estimate is over `slack` times the first's.
void shortlist(std::vector<Product>& products, int most, double slack);

/// Fills the kernel cache, and prints the kernels that spill.
void compile_options(const std::vector<Product>& products);

/// Prints "family,case,step,kernel,us" for each option, on the current device.
void time_options(const std::vector<Product>& products);

/// Fits the cost model to the lines that `time_options` printed, and writes the constants into its `header`.
void fit_machine(const std::vector<Product>& products, const std::string& times, const std::string& header, int rounds);

}  // namespace fusemm::bench
