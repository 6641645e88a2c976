#include "backends/native/kernels.h"
#include "backends/native/map/generate.h"
#include "cuda/kernel.h"
#include "fusemm/error.h"

namespace fusemm::native {
namespace {

constexpr double kLaunchUs = 2;

plan::Candidate candidate_for(const plan::Map& map, const plan::Request& request) {
  Emitter emitter(map.body, map.extent(), request.buffers);
  const MapTiling tiling = choose_tiling(emitter);
  MapKernel generated = generate_map(emitter, tiling, request);
  const auto source = std::make_shared<const plan::KernelSource>(std::move(generated.source));
  const cuda::LaunchShape shape{.grid = {static_cast<unsigned>(generated.blocks), 1, 1},
                                .threads = static_cast<unsigned>(tiling.threads()),
                                .pdl = request.pdl.starts_early};
  auto load = [source, shape, target = request.target, arguments = emitter.arguments()]() -> plan::Launcher {
    return [kernel = cuda::Kernel(cuda::compile(*source, target)), shape, arguments](const plan::Bindings& bindings) {
      ArgumentList::Words words;
      arguments.bind(bindings, words);
      void* parameter = words.data();
      kernel.launch(shape, &parameter, bindings.stream);
    };
  };
  return {.kernel = tiling.name(),
          .estimated_us = kLaunchUs + plan::roofline_of(request.step, request.target).us(),
          .state_bytes = generated.state_bytes,
          .source = [source] { return *source; },
          .load = std::move(load)};
}

}  // namespace

plan::Offer offer_map(const plan::Map& map, const plan::Request& request) {
  try {
    return {.candidates = {candidate_for(map, request)}};
  } catch (const Error& error) {
    return plan::Offer::refuse(error.what());
  }
}

}  // namespace fusemm::native
