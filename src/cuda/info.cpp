#include "cuda/info.h"

#include "cuda/disk_cache.h"
#include "cuda/driver.h"
#include "cuda/nvrtc.h"
#include "support/text.h"

namespace fusemm::cuda {
namespace {

void describe_driver(LibraryInfo& info) {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "reading the driver's version");
  info.version = format("{}.{}", version / 1000, version % 1000 / 10);
  info.path = driver().library.path();
}

void describe_nvrtc(LibraryInfo& info) {
  info.version = nvrtc_version();
  info.path = nvrtc_library().path();
}

/// cuBLASLt and cuDNN number their versions alike.
void describe_vendor(LibraryInfo& info, const Library& library, const char* get_version) {
  const std::size_t version = library.symbol<std::size_t (*)()>(get_version)();
  info.version = format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  info.path = library.path();
}

void describe_cublaslt(LibraryInfo& info) {
  describe_vendor(info, Library(toolkit_files("cublasLt")), "cublasLtGetVersion");
}
void describe_cudnn(LibraryInfo& info) { describe_vendor(info, Library({kCudnnFile}), "cudnnGetVersion"); }

LibraryInfo probe(const char* name, void (*describe)(LibraryInfo&)) {
  LibraryInfo info{.name = name};
  info.problem = failure_of([&] { describe(info); }).value_or("");
  return info;
}

}  // namespace

std::vector<LibraryInfo> library_info() {
  return {probe("driver", describe_driver), probe("NVRTC", describe_nvrtc), probe("cuBLASLt", describe_cublaslt),
          probe("cuDNN", describe_cudnn)};
}

std::optional<std::string> kernel_cache_problem() { return DiskCache::from_environment().problem(); }

}  // namespace fusemm::cuda
