// Calibrates the Hopper kernels' cost model (docs/internals/kernels.md).

#include <future>
#include <iostream>

#include "bench/calibration/matmuls.h"
#include "cuda/device.h"
#include "support/text.h"

int main(int count, char** words) try {
  using namespace fusemm::bench;
  const std::vector<std::string> arguments(words + 1, words + count);
  const std::string command = arguments.empty() ? "" : arguments[0];
  if (command == "fit" && arguments.size() == 5) {
    fit_constants(matmuls_of(arguments[1]), arguments[2], arguments[3], std::stoi(arguments[4]));
  } else if ((command == "compile" || command == "time") && arguments.size() == 4) {
    std::vector<Subject> subjects = matmuls_of(arguments[1]);
    shortlist(subjects, std::stoi(arguments[2]), std::stod(arguments[3]));
    std::future<void> compiled = std::async(std::launch::async, [&] { compile_options(subjects); });
    if (command == "time") {
      if (!fusemm::cuda::current_target().is_hopper()) fusemm::fail("the GPU is not sm_90");
      time_options(subjects);
    }
    compiled.get();
  } else {
    fusemm::fail(
        "usage: calibrate compile|time SUITE MOST_OPTIONS SLACK\n"
        "       calibrate fit SUITE TIMES GPU_MODELS_CPP ROUNDS    (0 rounds only report)");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
