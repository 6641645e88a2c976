#pragma once

#include <string>
#include <vector>

// NVIDIA's libraries as Python packages.

namespace fusemm::cuda {

/// The folders under a package folder called "nvidia" that hold libraries.
std::vector<std::string> package_folders(const std::string& nvidia);

/// Has these searched before the system's: an interpreter's frameworks expect the libraries that came with them.
void prefer_library_folders(std::vector<std::string> folders);

}  // namespace fusemm::cuda
