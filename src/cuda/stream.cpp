#include "cuda/stream.h"

#include "cuda/driver.h"

namespace fusemm::cuda {
namespace {

Owned<CUgraph> capture(const std::function<void(void*)>& enqueue) {
  const Stream owner;
  auto* const stream = static_cast<CUstream>(owner.get());
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "starting a stream capture");
  CUgraph graph = nullptr;
  try {
    enqueue(stream);
  } catch (...) {
    if (driver().cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS) driver().cuGraphDestroy(graph);
    throw;
  }
  check(driver().cuStreamEndCapture(stream, &graph), "capturing a stream");
  return {graph, driver().cuGraphDestroy};
}

}  // namespace

Stream::Stream() {
  current_context();
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "making a stream");
  stream_ = {stream, [](void* owned) { driver().cuStreamDestroy(static_cast<CUstream>(owned)); }};
}

CapturedGraph::CapturedGraph(const std::function<void(void*)>& enqueue) {
  const Owned<CUgraph> graph = capture(enqueue);
  check(driver().cuGraphGetNodes(graph.get(), nullptr, &nodes_), "reading a CUDA graph");
  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, graph.get(), 0), "instantiating a CUDA graph");
  executable_ = {executable, [](void* owned) { driver().cuGraphExecDestroy(static_cast<CUgraphExec>(owned)); }};
}

void CapturedGraph::launch(void* stream) const {
  current_context();
  check(driver().cuGraphLaunch(static_cast<CUgraphExec>(executable_.get()), static_cast<CUstream>(stream)),
        "launching a CUDA graph");
}

}  // namespace fusemm::cuda
