#ifndef FUSEMM_CPU_ONLY

#include "launch.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <map>
#include <thread>

#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/stream.h"

namespace fusemm::python {
namespace {

using cuda::check;
using cuda::DeviceBuffer;

constexpr std::size_t kLeastStateBytes = 16 << 10;

struct CaptureApi {
  using CaptureInfo = CUresult (*)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**,
                                   std::size_t*);

  cuda::Library library;
  // CUDA 12 and 13 give the plain name different arguments, and both drivers have this version.
  CaptureInfo capture_of = library.symbol<CaptureInfo>("cuStreamGetCaptureInfo_v2");
  FUSEMM_FUNCTION(cuUserObjectCreate);
  FUSEMM_FUNCTION(cuGraphRetainUserObject);
};

CaptureApi load_capture_api() { return {cuda::driver().library}; }
const CaptureApi& capture_api() { return cuda::load_once<load_capture_api>(); }

/// Frameworks' allocators are of no use here: they take all that is allocated during a capture for part of the graph.
DeviceBuffer zeroed(std::size_t bytes) {
  const cuda::RelaxedCapture relaxed;
  DeviceBuffer buffer(bytes);
  const cuda::Stream aside;
  check(cuda::driver().cuMemsetD32Async(cuda::device_pointer(buffer.data()), 0, bytes / 4,
                                        static_cast<CUstream>(aside.get())),
        "zeroing a stream's state");
  cuda::synchronize(aside.get());
  return buffer;
}

/// One handle stands for a different stream in each thread.
using StreamKey = std::pair<void*, std::thread::id>;

StreamKey key_of(void* stream) {
  return {stream, stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id()};
}

/// For each stream, ever larger states. Work that is already enqueued may still use the smaller ones.
using StatesByStream = std::map<StreamKey, std::vector<DeviceBuffer>>;

struct Capture {
  StatesByStream states;
  std::map<const void*, Program> programs;
  std::atomic<bool> is_gone = false;  ///< Set by the driver, once no graph is left that was made from it.
};

class States {
 public:
  void* state_for(const Program& program, void* stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
    check(capture_api().capture_of(static_cast<CUstream>(stream), &status, &id, &graph, nullptr, nullptr),
          "querying a stream");
    const std::scoped_lock lock(mutex_);
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      retired_.clear();
      return state_in(eager_, stream, program.state_bytes());
    }
    Capture& capture = capture_of(id, graph);
    capture.programs.try_emplace(&program.explanation(), program);
    return state_in(capture.states, stream, program.state_bytes());
  }

 private:
  void* state_in(StatesByStream& states, void* stream, std::size_t bytes) {
    if (bytes == 0) return nullptr;
    std::vector<DeviceBuffer>& buffers = states[key_of(stream)];
    if (buffers.empty() || buffers.back().size() < bytes) buffers.push_back(take_state(bytes));
    return buffers.back().data();
  }

  DeviceBuffer take_state(std::size_t bytes) {
    const auto found = spare_.lower_bound(bytes);
    if (found == spare_.end()) return zeroed(std::bit_ceil(std::max(bytes, kLeastStateBytes)));
    return std::move(spare_.extract(found).mapped());
  }

  Capture& capture_of(cuuint64_t id, CUgraph graph) {
    if (const auto found = captures_.find(id); found != captures_.end()) return found->second;
    for (auto entry = captures_.begin(); entry != captures_.end();) {
      entry = recycle(entry->second) ? captures_.erase(entry) : std::next(entry);
    }
    Capture& capture = captures_[id];
    const CUhostFn mark_gone = [](void* flag) { *static_cast<std::atomic<bool>*>(flag) = true; };
    CUuserObject watcher = nullptr;
    check(capture_api().cuUserObjectCreate(&watcher, &capture.is_gone, mark_gone, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
          "watching a CUDA graph");
    check(capture_api().cuGraphRetainUserObject(graph, watcher, 1, CU_GRAPH_USER_OBJECT_MOVE), "watching a CUDA graph");
    return capture;
  }

  bool recycle(Capture& capture) {
    if (!capture.is_gone) return false;
    for (auto& [stream, buffers] : capture.states) {
      for (DeviceBuffer& buffer : buffers) spare_.emplace(buffer.size(), std::move(buffer));
    }
    for (auto& [identity, program] : capture.programs) retired_.push_back(std::move(program));
    return true;
  }

  std::mutex mutex_;
  StatesByStream eager_;
  std::map<cuuint64_t, Capture> captures_;
  std::multimap<std::size_t, DeviceBuffer> spare_;  ///< By size. Every run leaves its state zero.
  std::vector<Program> retired_;                    ///< Freeing their memory waits for the device, so not in a capture.
};

}  // namespace

void* state_for(const Program& program, void* stream) { return cuda::per_context<States>().state_for(program, stream); }

}  // namespace fusemm::python

#endif
