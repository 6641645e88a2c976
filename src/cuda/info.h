#pragma once

#include <optional>
#include <string>
#include <vector>

namespace fusemm::cuda {

struct LibraryInfo {
  std::string name;     ///< "driver", "NVRTC", "cuBLASLt" or "cuDNN".
  std::string version;  ///< Empty if it cannot be used.
  std::string path;
  std::string problem;  ///< Why it cannot be used.
};

/// Loads each of NVIDIA's libraries and reports on it.
std::vector<LibraryInfo> library_info();

/// Why compiled kernels are not kept under cache_folder() of support/environment.h, if they are not.
std::optional<std::string> kernel_cache_problem();

}  // namespace fusemm::cuda
