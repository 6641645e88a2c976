#include "backends/cudnn/launch.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "backends/cudnn/descriptor.h"
#include "cuda/driver.h"
#include "cuda/nvrtc.h"
#include "support/text.h"

namespace fusemm::cudnn {

#ifndef FUSEMM_HAS_CUDNN

void check_available() { fail("fusemm was built without the headers of cuDNN 9.11 or later"); }
plan::Launcher load(const Graph&, int, int64_t) { fail("fusemm was built without cuDNN"); }

#else

namespace {

cudnnHandle_t make_handle() {
  // cuDNN opens these two by bare name. It can do without cuBLASLt.
  cuda::nvrtc_library();
  cuda::failure_of([] { return cuda::Library(cuda::toolkit_files("cublasLt")); });
  cudnnHandle_t handle = nullptr;
  check(api().cudnnCreate(&handle), "starting");
  return handle;
}

/// A handle serves one thread at a time.
struct Handle {
  cudnnHandle_t handle = make_handle();
  std::mutex mutex;
};

/// A context's handles. Plans take seconds to build, so they have handles of their own and hold up no launch.
struct Handles {
  Handle for_launches;
  std::mutex mutex;
  std::list<Handle> for_plans;

  /// Locks an idle one, or a new one.
  std::pair<cudnnHandle_t, std::unique_lock<std::mutex>> borrow_for_plan() {
    const std::lock_guard guard(mutex);
    for (Handle& idle : for_plans) {
      if (std::unique_lock lock(idle.mutex, std::try_to_lock); lock) return {idle.handle, std::move(lock)};
    }
    Handle& added = for_plans.emplace_back();
    return {added.handle, std::unique_lock(added.mutex)};
  }
};

/// Whether the engine gives the same bits on every run, and rounds no more than the step allows.
bool is_faithful(const Descriptor& config) {
  const std::vector<Descriptor> engine =
      config.children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(
      engine.at(0).read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, std::ssize(notes), notes.data()));
  return std::ranges::none_of(notes, [](cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC || note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION;
  });
}

std::vector<Descriptor> ranked_configs(const Descriptor& operations, cudnnBackendHeurMode_t mode) {
  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristics.refer(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, {operations})
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
      .finalize("ranking its engines");
  const int64_t count = heuristics.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
  return heuristics.children(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count);
}

Descriptor build_plan(cudnnHandle_t handle, const Descriptor& config, int64_t scratch_bytes) {
  if (!is_faithful(config)) fail("its engine is not deterministic, or rounds too much");
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.refer(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, {config})
      .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .finalize("building a plan");
  int64_t needed = 0;
  plan.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &needed);
  if (needed > scratch_bytes) fail("its plan needs {} bytes of workspace, and has {}", needed, scratch_bytes);
  return plan;
}

Descriptor choose_plan(const Graph& graph, int rank, int64_t scratch_bytes) {
  const auto [handle, lock] = cuda::per_context<Handles>().borrow_for_plan();
  Descriptor operations(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  operations.refer(CUDNN_ATTR_OPERATIONGRAPH_OPS, describe_operations(graph))
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .finalize("describing the graph");
  std::optional<std::string> first_failure;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const Descriptor& config : ranked_configs(operations, mode)) {
      if (rank-- > 0) continue;
      try {
        return build_plan(handle, config, scratch_bytes);
      } catch (const Error& error) {
        if (!first_failure) first_failure = error.what();
      }
    }
  }
  fail("cuDNN has no plan for '{}': {}; CUDNN_LOGLEVEL_DBG=2 with CUDNN_LOGDEST_DBG=stderr shows more", describe(graph),
       first_failure ? *first_failure : last_error());
}

class LoadedGraph {
 public:
  LoadedGraph(const Graph& graph, int rank, int64_t scratch_bytes)
      : graph_(graph), plan_(choose_plan(graph, rank, scratch_bytes)) {}

  void launch(const plan::Bindings& bindings) const {
    const cuda::RelaxedCapture relaxed;  // The first call may finish loading the kernel.
    const Descriptor arguments = bind(bindings);
    const std::lock_guard lock(handle_.mutex);
    check(api().cudnnSetStream(handle_.handle, static_cast<cudaStream_t>(bindings.stream)), "taking the stream");
    check(api().cudnnBackendExecute(handle_.handle, plan_.get(), arguments.get()), "launching");
  }

 private:
  Descriptor bind(const plan::Bindings& bindings) const {
    std::vector<int64_t> ids;
    std::vector<const void*> addresses;
    for (std::size_t index = 0; index < graph_.tensors.size(); ++index) {
      const GraphTensor& tensor = graph_.tensors[index];
      if (tensor.is_virtual()) continue;
      ids.push_back(static_cast<int64_t>(index) + 1);
      addresses.push_back(tensor.address ? tensor.address->in(bindings) : static_cast<const void*>(&*tensor.constant));
    }
    return Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
        .set_all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids)
        .set_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses)
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, bindings.scratch)
        .finalize("binding the buffers");
  }

  Handle& handle_ = cuda::per_context<Handles>().for_launches;
  Graph graph_;
  Descriptor plan_;
};

}  // namespace

void check_available() { api(); }

plan::Launcher load(const Graph& graph, int rank, int64_t scratch_bytes) {
  const auto loaded = std::make_shared<const LoadedGraph>(graph, rank, scratch_bytes);
  return [loaded](const plan::Bindings& bindings) { loaded->launch(bindings); };
}

#endif

}  // namespace fusemm::cudnn
