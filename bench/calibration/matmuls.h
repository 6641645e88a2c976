#pragma once

#include <string>
#include <vector>

#include "backends/native/gemm/sm90/family.h"
#include "bench/suite.h"
#include "compiler/task.h"

namespace fusemm::bench {

/// One matmul of a case, with every way in which the Hopper kernels could run it.
struct Subject {
  std::string name;  ///< "family,case,step"
  compiler::Task task;
  native::sm90::Problem problem;
  std::vector<native::sm90::Option> options;  ///< As they are offered: the untuned choice is first.
  std::vector<double> counts;                 ///< The rows of each expert.
};

std::vector<Subject> matmuls_of(const std::string& suite);

/// Keeps the first `most` options of each matmul, unless their estimate is over `slack` times the first's.
void shortlist(std::vector<Subject>& subjects, int most, double slack);

/// Fills the kernel cache, and prints the kernels that spill.
void compile_options(const std::vector<Subject>& subjects);

/// Prints "family,case,step,kernel,us" for each option, on the current device.
void time_options(const std::vector<Subject>& subjects);

/// Fits the cost model to the lines that `time_options` printed, and writes the constants into the `file` of GPU
/// models.
void fit_constants(const std::vector<Subject>& subjects, const std::string& times, const std::string& file, int rounds);

}  // namespace fusemm::bench
