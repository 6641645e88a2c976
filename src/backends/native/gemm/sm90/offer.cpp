#include <memory>

#include "backends/native/gemm/sm90/launch.h"
#include "backends/native/gemm/sm90/search.h"
#include "backends/native/gemm/sm90/source.h"
#include "backends/native/kernels.h"

namespace fusemm::native {

plan::Offer offer_sm90(const plan::Matmul& matmul, const plan::Request& request) {
  auto described = sm90::describe(matmul, request);
  if (const auto* refusal = std::get_if<std::string>(&described)) return plan::Offer::refuse(*refusal);
  const auto problem = std::make_shared<const sm90::Problem>(std::get<sm90::Problem>(std::move(described)));
  const auto candidate_of = [=](const sm90::Option& option) {
    return plan::Candidate{.kernel = name_of(option.config, option.layout),
                           .estimated_us = option.us,
                           .state_bytes = problem->direct_epilogue.code.state_bytes,
                           .serves_bucket = option.serves_bucket,
                           .source = [=] { return generate(*problem, option.config, option.layout); },
                           .load = [=] { return load(*problem, option.config, option.layout); }};
  };
  plan::Offer offer;
  for (const sm90::Option& option : sm90::ranked_options(*problem)) offer.candidates.push_back(candidate_of(option));
  offer.unlisted = [=](std::string_view kernel) {
    const std::optional<sm90::Option> option = sm90::option_named(*problem, kernel);
    return option ? std::optional(candidate_of(*option)) : std::nullopt;
  };
  if (offer.candidates.empty())
    offer.refusal = "no tile of the tuned kernels has room for these groups and this epilogue";
  return offer;
}

}  // namespace fusemm::native
