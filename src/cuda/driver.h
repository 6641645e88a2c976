#pragma once

#include <cuda.h>

#include <map>
#include <mutex>
#include <string_view>

#include "cuda/context.h"
#include "cuda/library.h"

namespace fusemm::cuda {

/// Every CUDA 12 driver has these, but where a comment says otherwise.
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
  FUSEMM_FUNCTION(cuMemcpyDtoDAsync);
  FUSEMM_FUNCTION(cuMemsetD8);
  FUSEMM_FUNCTION(cuMemsetD32Async);
  FUSEMM_FUNCTION(cuStreamCreate);
  FUSEMM_FUNCTION(cuStreamDestroy);
  FUSEMM_FUNCTION(cuStreamSynchronize);
  FUSEMM_FUNCTION(cuStreamGetCtx);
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
  // Newer headers turn this name into that of a version which drivers before 12.8 lack.
  decltype(&::cuEventElapsedTime) elapsed_time = library.symbol<decltype(elapsed_time)>("cuEventElapsedTime");
  FUSEMM_FUNCTION(cuLibraryLoadData);
  FUSEMM_FUNCTION(cuLibraryGetKernel);
  FUSEMM_FUNCTION(cuKernelGetAttribute);
  FUSEMM_FUNCTION(cuKernelSetAttribute);
  FUSEMM_FUNCTION(cuKernelGetFunction);
  FUSEMM_FUNCTION(cuLaunchKernelEx);
  FUSEMM_FUNCTION(cuOccupancyMaxActiveBlocksPerMultiprocessor);
  FUSEMM_FUNCTION(cuOccupancyMaxActiveClusters);
  FUSEMM_FUNCTION(cuTensorMapEncodeTiled);
  // Null before 12.4, which brought green contexts.
  FUSEMM_OPTIONAL_FUNCTION(cuStreamGetGreenCtx);
  FUSEMM_OPTIONAL_FUNCTION(cuCtxGetDevResource);
};

/// The initialized driver. Throws if there is none, or no GPU.
const Driver& driver();

/// The file names of a toolkit library, such as "nvrtc", for the CUDA releases that the driver can run, newest first.
std::vector<std::string> toolkit_files(const char* name);

/// Throws an Error that names the action, such as "copying to the GPU", and the driver's cause.
void check(CUresult result, std::string_view action);

int attribute_of(CUdevice device, CUdevice_attribute attribute);
/// 90 for sm_90.
int capability_of(CUdevice device);

/// The current context's own T, made on first use. It is never destroyed, since at exit the driver may go first.
template <class T>
T& per_context() {
  static auto& all = *new Guarded<std::map<ContextId, T>>;
  const ContextId id = id_of(current_context());
  const std::lock_guard lock(all.mutex);
  return all.value[id];
}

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
