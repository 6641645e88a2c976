#include "backends/native/kernels.h"
#include "backends/native/route/source.h"
#include "cuda/kernel.h"
#include "kernels/route/shares.cuh"
#include "support/text.h"

namespace fusemm::native {
namespace {

constexpr double kLaunchUs = 2, kStageUs = 0.6;

plan::Launcher load(const RouteKernel& generated, const plan::Target& target, const plan::Pdl& pdl) {
  device::RouteShares shares{};
  cuda::LaunchShape shape{.grid = {0, 1, 1}, .threads = device::kRouteThreads, .pdl = pdl.starts_early};
  for (std::size_t i = 0; i < generated.blocks.size(); ++i) {
    shares.blocks[i] = static_cast<unsigned>(generated.blocks[i]);
    shape.grid[0] += shares.blocks[i];
  }
  return [shares, shape, arguments = generated.arguments,
          kernel = cuda::Kernel(cuda::compile(generated.source, target))](const plan::Bindings& bindings) {
    device::RouteShares given = shares;
    ArgumentList::Words words;
    std::array<void*, 1 + device::kMostRouteStages> parameters{&given};
    std::span<std::uint64_t> rest = words;
    for (std::size_t i = 0; i < arguments.size(); rest = rest.subspan(arguments[i++].size())) {
      arguments[i].bind(bindings, rest);
      parameters[1 + i] = rest.data();
    }
    kernel.launch(shape, parameters.data(), bindings.stream);
  };
}

plan::Candidate candidate_for(const plan::Route& route, const plan::Request& request) {
  const auto generated = std::make_shared<const RouteKernel>(generate_route(route, request));
  std::size_t words = 0;
  for (const ArgumentList& arguments : generated->arguments) words += arguments.size();
  if (words > ArgumentList::kCapacity)
    fail("its stages need more than {} addresses and strides", ArgumentList::kCapacity);
  return {.kernel = format("route stages={} beside={}", route.stages.size(), route.beside.size()),
          .estimated_us = kLaunchUs + kStageUs * static_cast<double>(route.stages.size() - 1) +
                          plan::roofline_of(request.step, request.target).us(),
          .source = [generated] { return generated->source; },
          .load = [generated, target = request.target, pdl = request.pdl] { return load(*generated, target, pdl); }};
}

}  // namespace

plan::Offer offer_route(const plan::Route& route, const plan::Request& request) {
  try {
    return {.candidates = {candidate_for(route, request)}};
  } catch (const Error& error) {
    return plan::Offer::refuse(error.what());
  }
}

}  // namespace fusemm::native
