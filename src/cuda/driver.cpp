#include "cuda/driver.h"

#include <algorithm>

#include "support/text.h"

namespace fusemm::cuda {
namespace {

constexpr int kOldestCuda = 12, kNewestCuda = 13;

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (api.cuGetErrorName(result, &name) != CUDA_SUCCESS || api.cuGetErrorString(result, &meaning) != CUDA_SUCCESS) {
    return format("CUDA error {}", static_cast<int>(result));
  }
  return format("{} ({})", meaning, name);
}

Library open_driver() {
  try {
    return Library({"libcuda.so.1"});
  } catch (const Error&) {
    fail("no NVIDIA driver is installed (libcuda.so.1 cannot be loaded)");
  }
}

int version_of(const Library& driver) {
  int version = 0;
  driver.symbol<decltype(&cuDriverGetVersion)>("cuDriverGetVersion")(&version);
  return version;
}

Driver load_driver() {
  const Library library = open_driver();
  if (const int version = version_of(library); version / 1000 < kOldestCuda) {
    fail("the NVIDIA driver supports CUDA {}.{}, and fusemm needs CUDA {} or later", version / 1000,
         version % 1000 / 10, kOldestCuda);
  }
  const Driver api{library};
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    fail("the NVIDIA driver did not start: {}", describe(api, result));
  }
  return api;
}

}  // namespace

const Driver& driver() { return load_once<load_driver>(); }

std::vector<std::string> toolkit_files(const char* name) {
  int newest = kNewestCuda;  // Without a driver, kernels are compiled for another machine.
  failure_of([&] { newest = std::clamp(version_of(open_driver()) / 1000, kOldestCuda, kNewestCuda); });
  std::vector<std::string> files;
  for (int major = newest; major >= kOldestCuda; --major) files.push_back(format("lib{}.so.{}", name, major));
  return files;
}

void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) fail("{} failed: {}", action, describe(driver(), result));
}

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, attribute, device), "reading the GPU's properties");
  return value;
}

int capability_of(CUdevice device) {
  return attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
         attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

}  // namespace fusemm::cuda
