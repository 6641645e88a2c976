// Stands in for a driver of CUDA 12.2 with one H100, so that loading and launching are tested against the functions
// that such a driver has. Its memory is the host's, and its kernels do nothing.

#include <cstdlib>
#include <map>

namespace {

thread_local void* current = nullptr;

template <class T>
int give(T* place, T value) {
  *place = value;
  return 0;
}

int some_handle(void** place) {
  static int object;
  return give<void*>(place, &object);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
extern "C" {

int cuDriverGetVersion(int* version) { return give(version, 12020); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDevicePrimaryCtxRetain(void** context) { return some_handle(context); }
int cuCtxGetCurrent(void** context) { return give(context, current); }
int cuCtxSetCurrent(void* context) { return give(&current, context); }
int cuLibraryGetKernel(void** kernel) { return some_handle(kernel); }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count) { return give(count, 1); }
int cuOccupancyMaxActiveClusters(int* count) { return give(count, 8); }
int cuMemAlloc_v2(void** memory, std::size_t bytes) { return give(memory, std::aligned_alloc(256, (bytes | 255) + 1)); }
int cuLaunchKernelEx(const void* /*config*/, void* kernel) { return kernel != nullptr && current != nullptr ? 0 : 1; }

int cuDeviceGetAttribute(int* value, int attribute) {
  // The SMs, the major capability and the shared memory of a block.
  std::map<int, int> values{{16, 132}, {75, 9}, {97, 232448}};
  return give(value, values[attribute]);
}

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetId)
SUCCEEDS(cuDeviceGetName)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventElapsedTime)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuGetErrorName)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuGraphGetNodes)
SUCCEEDS(cuGraphInstantiateWithFlags)
SUCCEEDS(cuGraphLaunch)
SUCCEEDS(cuGraphRetainUserObject)
SUCCEEDS(cuInit)
SUCCEEDS(cuKernelGetAttribute)
SUCCEEDS(cuKernelGetFunction)
SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuLibraryLoadData)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemcpyDtoD_v2)
SUCCEEDS(cuMemcpyDtoDAsync_v2)
SUCCEEDS(cuMemcpyDtoH_v2)
SUCCEEDS(cuMemcpyHtoD_v2)
SUCCEEDS(cuMemsetD32Async)
SUCCEEDS(cuMemsetD8_v2)
SUCCEEDS(cuStreamBeginCapture_v2)
SUCCEEDS(cuStreamCreate)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamEndCapture)
SUCCEEDS(cuStreamGetCaptureInfo_v2)
SUCCEEDS(cuStreamGetCtx)
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuTensorMapEncodeTiled)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuUserObjectCreate)
}
// NOLINTEND(readability-identifier-naming)
