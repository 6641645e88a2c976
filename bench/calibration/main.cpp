// Calibrates a GEMM family's cost model (docs/internals/kernels.md).

#include <future>
#include <iostream>

#include "bench/calibration/matmuls.h"
#include "bench/runner.h"
#include "cuda/device.h"
#include "support/text.h"

int main(int count, char** words) try {
  using namespace fusemm::bench;
  const std::vector<std::string> arguments(words + 1, words + count);
  const std::string command = arguments.empty() ? "" : arguments[0];
  const bool fits = command == "fit" && (arguments.size() == 6 || arguments.size() == 7);
  if (!fits && ((command != "compile" && command != "time") || arguments.size() != 5)) {
    fusemm::fail(
        "usage: calibrate compile|time sm90|sm80 SUITE MOST_OPTIONS SLACK\n"
        "       calibrate fit sm90|sm80 SUITE TIMES GPU_MODELS_CPP ROUNDS [LAST]\n"
        "0 rounds only report. With LAST, only so many constants at the end may change");
  }
  const CostModel model = cost_model(arguments[1]);
  std::vector<Subject> subjects = matmuls_of(arguments[2], model);
  if (fits) {
    const std::size_t last = arguments.size() == 7 ? std::stoul(arguments[6]) : model.constants.size();
    if (last < 1 || last > model.constants.size()) fusemm::fail("LAST is from 1 to {}", model.constants.size());
    fit_constants(subjects, model.constants, arguments[3], arguments[4], std::stoi(arguments[5]), last);
    return 0;
  }
  const bool times = command == "time";
  if (times && !fusemm::cuda::current_target().is_hopper()) fusemm::fail("the GPU is not sm_90");
  const auto limit = limit_to_sm80(times && !model.target.is_hopper(), {});
  shortlist(subjects, std::stoi(arguments[3]), std::stod(arguments[4]));
  std::future<void> compiled = std::async(std::launch::async, [&] { compile_options(subjects, model.target); });
  if (times) time_options(subjects);
  compiled.get();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
