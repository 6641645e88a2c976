#pragma once

#include <functional>
#include <span>

#include "fusemm/program.h"

// Running programs on a framework's streams, any of which may be under capture. Nothing here needs the GIL.

namespace fusemm::python {

/// As `compile`, but it leaves a stream capture that is under way intact, or throws.
Program compile_beside_captures(const Graph& graph, const Options& options);

/// While `work` runs, nothing that this thread frees or unloads ends a stream capture.
void shield_captures(const std::function<void()>& work);

/// Enqueues one run, in the calling thread's CUDA context. Each stream has a state of its own, and so has each
/// captured graph, which also keeps `program` alive. On the CPU, `workspace` is not used.
void launch(const Program& program, std::span<const void* const> inputs, std::span<void* const> outputs,
            PackedWeights weights, void* workspace, void* stream, std::optional<std::int64_t> tokens = {});

/// The zeroed state for a run of `program` that is about to be enqueued on `stream`, in the current CUDA context.
///
/// A captured graph may be replayed on any stream, beside other graphs, so it gets states of its own. It also keeps a
/// copy of `program`, whose literals its kernels read. No call touches the stream, so none can spoil a capture.
void* state_for(const Program& program, void* stream);

}  // namespace fusemm::python
