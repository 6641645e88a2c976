#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "backends/native/gemm/common/load.h"
#include "bench/suite.h"
#include "compiler/task.h"

namespace fusemm::bench {

/// One way to run a matmul.
struct Option {
  plan::Candidate candidate;
  std::function<double(std::span<const native::Share> load, std::span<const double> constants)> estimate_us;
};

/// One matmul of a case.
struct Subject {
  std::string name;  ///< "family,case,step"
  compiler::Task task;
  std::vector<Option> options;  ///< As they are offered: the untuned choice is first.
  std::vector<double> counts;   ///< The rows of each expert.
};

/// A GEMM family's cost model, for an H100.
struct CostModel {
  plan::Target target;
  std::vector<double> constants;
  std::vector<Option> (*options_of)(const plan::Matmul&, const plan::Request&);
};

/// "sm90" or "sm80".
CostModel cost_model(std::string_view family);

std::vector<Subject> matmuls_of(const std::string& suite, const CostModel& model);

/// Keeps the first `most` options of each matmul, unless their estimate is over `slack` times the first's.
void shortlist(std::vector<Subject>& subjects, int most, double slack);

/// Fills the kernel cache, and prints the kernels that spill.
void compile_options(const std::vector<Subject>& subjects, const plan::Target& target);

/// Prints "family,case,step,kernel,us" for each option, on the current device.
void time_options(const std::vector<Subject>& subjects);

/// Fits the cost model to the lines that `time_options` printed, and writes the constants into the `file` of GPU
/// models. Only the `last` so many may change.
void fit_constants(const std::vector<Subject>& subjects, const std::vector<double>& start, const std::string& times,
                   const std::string& file, int rounds, std::size_t last);

}  // namespace fusemm::bench
