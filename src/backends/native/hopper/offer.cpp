#include <memory>

#include "backends/native/hopper/launch.h"
#include "backends/native/hopper/source.h"
#include "backends/native/kernels.h"

namespace fusemm::native {

using namespace hopper;

plan::Offer offer_hopper(const plan::Matmul& matmul, const plan::Request& request) {
  auto described = describe(matmul, request);
  if (auto* refusal = std::get_if<std::string>(&described)) return plan::Offer::refuse(*refusal);
  const auto problem = std::make_shared<const Problem>(std::get<Problem>(std::move(described)));
  const int depth = 128 / problem->token_bytes();
  const Config streamed{{Kind::Streamed, 2, 1, matmul.m <= 16 ? 16 : 64, depth, 1}};
  const Config tiled{{Kind::Tiled, 2, 1, 128, depth, 1}};
  plan::Offer offer;
  for (const Config& config : {matmul.m <= 64 ? streamed : tiled, matmul.m <= 64 ? tiled : streamed}) {
    const auto layout = lay_out(*problem, config);
    if (!layout) continue;
    offer.candidates.push_back({.kernel = name_of(config, *layout),
                                .estimated_us = plan::floor_of(request.step, request.target).us() + 1,
                                .state_bytes = problem->direct_epilogue.code.state_bytes,
                                .source = [=] { return generate(*problem, config, *layout); },
                                .load = [=] { return load(*problem, config, *layout); }});
  }
  return offer;
}

}  // namespace fusemm::native
