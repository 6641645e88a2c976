#pragma once

#include "fusemm/program.h"

namespace fusemm::python {

/// The zeroed state for a run of `program` that is about to be enqueued on `stream`, in the current CUDA context.
///
/// A captured graph may be replayed on any stream, beside other graphs, so it gets states of its own. It also keeps a
/// copy of `program`, whose literals its kernels read. No call touches the stream, so none can spoil a capture.
void* state_for(const Program& program, void* stream);

}  // namespace fusemm::python
