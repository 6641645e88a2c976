#include "cuda/context.h"

#include "cuda/driver.h"
#include "support/text.h"

namespace fusemm::cuda {
namespace {

CUcontext thread_context() {
  CUcontext context = nullptr;
  check(driver().cuCtxGetCurrent(&context), "finding the CUDA context");
  return context;
}

bool thread_is_on(int device) { return thread_context() != nullptr && current_device() == device; }

bool is_in_green_context() {
  if (driver().cuStreamGetGreenCtx == nullptr) return false;
  current_context();
  CUgreenCtx green = nullptr;
  check(driver().cuStreamGetGreenCtx(nullptr, &green), "finding the green context");
  return green != nullptr;
}

}  // namespace

Context current_context() {
  if (CUcontext context = thread_context()) return context;
  Context primary = primary_context(0);
  check(driver().cuCtxSetCurrent(static_cast<CUcontext>(primary)), "entering the CUDA context");
  return primary;
}

Context primary_context(int device) {
  static auto& retained = *new Guarded<std::map<int, CUcontext>>;
  const std::lock_guard lock(retained.mutex);
  CUcontext& context = retained.value[device];
  if (context == nullptr) {
    CUdevice gpu = 0;
    check(driver().cuDeviceGet(&gpu, device), format("opening GPU {}", device));
    check(driver().cuDevicePrimaryCtxRetain(&context, gpu), format("making a context on GPU {}", device));
  }
  return context;
}

Context context_of(void* stream, int device) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
    return thread_is_on(device) ? thread_context() : primary_context(device);
  }
  CUcontext context = nullptr;
  check(driver().cuStreamGetCtx(static_cast<CUstream>(stream), &context), "finding a stream's context");
  return context;
}

ContextId id_of(Context context) {
  unsigned long long id = 0;
  check(driver().cuCtxGetId(static_cast<CUcontext>(context), &id), "identifying the CUDA context");
  return {context, id};
}

int current_device() {
  current_context();
  CUdevice device = 0;
  check(driver().cuCtxGetDevice(&device), "finding the current GPU");
  return device;
}

int current_sm_count() {
  if (!is_in_green_context()) return attribute_of(current_device(), CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  CUdevResource resource{};
  check(driver().cuCtxGetDevResource(thread_context(), &resource, CU_DEV_RESOURCE_TYPE_SM),
        "counting a green context's SMs");
  return static_cast<int>(resource.sm.smCount);
}

ContextScope::ContextScope(Context context) {
  if (context == nullptr) return;
  previous_ = thread_context();
  if (previous_ == context) return;
  check(driver().cuCtxSetCurrent(static_cast<CUcontext>(context)), "entering the CUDA context");
  switched_ = true;
}

ContextScope::~ContextScope() {
  if (switched_) driver().cuCtxSetCurrent(static_cast<CUcontext>(previous_));
}

Home Home::current() {
  Home home;
  home.device_ = current_device();
  // A green context shares the primary one's memory, and may be destroyed long before a program is.
  home.context_ = is_in_green_context() ? primary_context(home.device_) : current_context();
  return home;
}

ContextScope Home::enter() const {
  return ContextScope(context_ == nullptr || thread_is_on(device_) ? nullptr : context_);
}

}  // namespace fusemm::cuda
