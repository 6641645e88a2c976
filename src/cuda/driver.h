#pragma once

#include <cuda.h>

#include <map>
#include <mutex>
#include <string_view>

#include "cuda/library.h"

namespace fusemm::cuda {

struct Driver {
  Library library;
  FUSEMM_FUNCTION(cuInit);
  FUSEMM_FUNCTION(cuDriverGetVersion);
  FUSEMM_FUNCTION(cuGetErrorName);
  FUSEMM_FUNCTION(cuGetErrorString);
  FUSEMM_FUNCTION(cuDeviceGet);
  FUSEMM_FUNCTION(cuDeviceGetAttribute);
  FUSEMM_FUNCTION(cuDeviceGetName);
  FUSEMM_FUNCTION(cuDevicePrimaryCtxRetain);
  FUSEMM_FUNCTION(cuCtxGetCurrent);
  FUSEMM_FUNCTION(cuCtxSetCurrent);
  FUSEMM_FUNCTION(cuCtxGetDevice);
  FUSEMM_FUNCTION(cuCtxGetId);
  FUSEMM_FUNCTION(cuMemAlloc);
  FUSEMM_FUNCTION(cuMemFree);
  FUSEMM_FUNCTION(cuMemcpyHtoD);
  FUSEMM_FUNCTION(cuMemcpyDtoH);
  FUSEMM_FUNCTION(cuMemcpyDtoD);
  FUSEMM_FUNCTION(cuMemsetD8);
  FUSEMM_FUNCTION(cuMemsetD32Async);
  FUSEMM_FUNCTION(cuStreamCreate);
  FUSEMM_FUNCTION(cuStreamDestroy);
  FUSEMM_FUNCTION(cuStreamSynchronize);
  FUSEMM_FUNCTION(cuStreamIsCapturing);
  FUSEMM_FUNCTION(cuStreamBeginCapture);
  FUSEMM_FUNCTION(cuStreamEndCapture);
  FUSEMM_FUNCTION(cuThreadExchangeStreamCaptureMode);
  FUSEMM_FUNCTION(cuGraphInstantiateWithFlags);
  FUSEMM_FUNCTION(cuGraphGetNodes);
  FUSEMM_FUNCTION(cuGraphLaunch);
  FUSEMM_FUNCTION(cuGraphDestroy);
  FUSEMM_FUNCTION(cuGraphExecDestroy);
  FUSEMM_FUNCTION(cuEventCreate);
  FUSEMM_FUNCTION(cuEventDestroy);
  FUSEMM_FUNCTION(cuEventRecord);
  FUSEMM_FUNCTION(cuEventElapsedTime);
  FUSEMM_FUNCTION(cuModuleLoadData);
  FUSEMM_FUNCTION(cuModuleGetFunction);
  FUSEMM_FUNCTION(cuFuncGetAttribute);
  FUSEMM_FUNCTION(cuFuncSetAttribute);
  FUSEMM_FUNCTION(cuLaunchKernelEx);
  FUSEMM_FUNCTION(cuOccupancyMaxActiveBlocksPerMultiprocessor);
  FUSEMM_FUNCTION(cuOccupancyMaxActiveClusters);
  FUSEMM_FUNCTION(cuTensorMapEncodeTiled);
};

/// The initialized driver. Throws if there is none, or no GPU.
const Driver& driver();

/// Throws an Error that names the action, such as "copying to the GPU", and the driver's cause.
void check(CUresult result, std::string_view action);

/// The thread's current context; without one, device 0's primary context becomes current.
CUcontext current_context();
/// Identifies the current context. Unlike its address, the number is never used again.
unsigned long long current_context_id();
CUdevice current_device();
int attribute_of(CUdevice device, CUdevice_attribute attribute);
/// 90 for sm_90.
int capability_of(CUdevice device);

/// The current context's own T, made on first use. It is never destroyed, since at exit the driver may go first.
template <class T>
T& per_context() {
  struct All {
    std::mutex mutex;
    std::map<unsigned long long, T> by_context;
  };
  static All& all = *new All;
  const unsigned long long id = current_context_id();
  const std::lock_guard lock(all.mutex);
  return all.by_context[id];
}

/// Makes a context current for a while, so that what was loaded in it runs from any thread.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

/// Lets this thread allocate and load without invalidating a stream capture that is under way.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

inline CUdeviceptr device_pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

}  // namespace fusemm::cuda
