#include "backends/native/kernels.h"
#include "backends/native/map/generate.h"
#include "cuda/kernel.h"
#include "fusemm/error.h"
#include "support/integers.h"

namespace fusemm::native {
namespace {

constexpr double kLaunchUs = 2;

plan::Candidate candidate_for(const plan::Map& map, const plan::Request& request) {
  Emitter emitter(map.body, map.extent(), request);
  const MapTiling tiling = choose_tiling(emitter);
  MapKernel generated = generate_map(emitter, tiling, request);
  const auto source = std::make_shared<const plan::KernelSource>(std::move(generated.source));
  const cuda::LaunchShape shape{.grid = {static_cast<unsigned>(generated.blocks), 1, 1},
                                .threads = static_cast<unsigned>(tiling.threads()),
                                .pdl = request.pdl.starts_early};
  const int64_t tile_rows = tiling.rows.tile();
  const int64_t across = generated.blocks / ceil_div(map.rows, tile_rows);
  auto load = [=, target = request.target, arguments = emitter.arguments()]() -> plan::Launcher {
    return [=, kernel = cuda::Kernel(cuda::compile(*source, target))](const plan::Bindings& bindings) {
      cuda::LaunchShape launched = shape;
      if (bindings.rows != 0) launched.grid[0] = static_cast<unsigned>(across * ceil_div(bindings.rows, tile_rows));
      ArgumentList::Words words;
      arguments.bind(bindings, words);
      void* parameter = words.data();
      kernel.launch(launched, &parameter, bindings.stream);
    };
  };
  return {.kernel = tiling.name(),
          .estimated_us = kLaunchUs + plan::roofline_of(request.step, request.target).us(),
          .state_bytes = generated.state_bytes,
          .takes_fewer_rows = tiling.rows.run == 1,  // A run must divide the rows.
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
