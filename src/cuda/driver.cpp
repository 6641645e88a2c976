#include "cuda/driver.h"

#include "support/text.h"

namespace fusemm::cuda {
namespace {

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
    return Library("libcuda.so.1");
  } catch (const Error&) {
    fail("no NVIDIA driver is installed (libcuda.so.1 cannot be loaded)");
  }
}

Driver load_driver() {
  const Library library = open_driver();
  int version = 0;
  library.symbol<decltype(&cuDriverGetVersion)>("cuDriverGetVersion")(&version);
  if (version / 1000 < CUDA_VERSION / 1000) {
    fail("the NVIDIA driver supports CUDA {}.{}, and this build needs CUDA {}", version / 1000, version % 1000 / 10,
         CUDA_VERSION / 1000);
  }
  const Driver api{library};
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    fail("the NVIDIA driver did not start: {}", describe(api, result));
  }
  return api;
}

CUcontext retain_primary_context() {
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, 0), "opening GPU 0");
  CUcontext context = nullptr;
  check(driver().cuDevicePrimaryCtxRetain(&context, device), "making a context on GPU 0");
  return context;
}

}  // namespace

const Driver& driver() { return load_once<load_driver>(); }

void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) fail("{} failed: {}", action, describe(driver(), result));
}

CUcontext current_context() {
  CUcontext context = nullptr;
  check(driver().cuCtxGetCurrent(&context), "finding the CUDA context");
  if (context != nullptr) return context;
  // Not load_once: a full card may have room for a context later.
  static const CUcontext kPrimary = retain_primary_context();
  check(driver().cuCtxSetCurrent(kPrimary), "entering the CUDA context");
  return kPrimary;
}

unsigned long long current_context_id() {
  unsigned long long id = 0;
  check(driver().cuCtxGetId(current_context(), &id), "identifying the CUDA context");
  return id;
}

CUdevice current_device() {
  current_context();
  CUdevice device = 0;
  check(driver().cuCtxGetDevice(&device), "finding the current GPU");
  return device;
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

ContextScope::ContextScope(CUcontext context) {
  check(driver().cuCtxGetCurrent(&previous_), "finding the CUDA context");
  if (previous_ == context) return;
  check(driver().cuCtxSetCurrent(context), "entering the CUDA context");
  switched_ = true;
}

ContextScope::~ContextScope() {
  if (switched_) driver().cuCtxSetCurrent(previous_);
}

}  // namespace fusemm::cuda
