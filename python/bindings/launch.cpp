#include "launch.h"

#ifndef FUSEMM_CPU_ONLY
#include "cuda/device.h"
#include "cuda/driver.h"
#endif

namespace fusemm::python {

Program compile_beside_captures(const Graph& graph, const Options& options) {
#ifndef FUSEMM_CPU_ONLY
  if (options.device != Device::Cpu && !cuda::unavailable_reason()) {
    // Literals go up on the default stream, which would wait for such a capture and so end it.
    if (cuda::is_capturing(nullptr)) {
      throw Error("cannot compile while a blocking stream is being captured; make this call once before the capture");
    }
    const cuda::RelaxedCapture relaxed;
    return compile(graph, options);
  }
#endif
  return compile(graph, options);
}

void shield_captures(const std::function<void()>& work) {
#ifndef FUSEMM_CPU_ONLY
  const cuda::RelaxedCapture relaxed;
#endif
  work();
}

void launch(const Program& program, std::span<const void* const> inputs, std::span<void* const> outputs,
            PackedWeights weights, [[maybe_unused]] void* workspace, [[maybe_unused]] void* stream,
            std::optional<std::int64_t> tokens) {
#ifndef FUSEMM_CPU_ONLY
  if (program.device() == Device::Cuda) {
    return program.run(inputs, outputs,
                       {.stream = stream,
                        .weights = std::move(weights),
                        .workspace = workspace,
                        .workspace_bytes = program.workspace_bytes(),
                        .state = state_for(program, stream),
                        .state_bytes = program.state_bytes(),
                        .tokens = tokens});
  }
#endif
  const Workspace own(program);
  RunContext context = own.context(nullptr, std::move(weights));
  context.tokens = tokens;
  program.run(inputs, outputs, context);
}

}  // namespace fusemm::python
