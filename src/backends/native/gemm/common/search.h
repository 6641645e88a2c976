#pragma once

#include <memory>

#include "backends/native/gemm/common/buckets.h"
#include "plan/backend.h"

// The candidate search of every tuned GEMM family. A family's `Problem` has `m`, `expert_rows`, `state_bytes()` and
// `takes_fewer_rows()`, and names two types: `Variant`, the choices that are compiled into a kernel, and `Option`, a
// RatedConfig. Beside it are:
//   variants_of(problem)            the kernels that are worth trying for M's bucket
//   options_of(problem, variant)    the ways to launch one
//   neighbours_of(problem, option)  further options near the best, for the tuner
//   option_named(problem, name)     any option, listed or not
//   name_of(config, layout), generate(problem, config, layout), load(problem, config, layout)
namespace fusemm::native {

/// `Config` is a Variant with the choices that are made at launch, and `Layout` what follows from it.
template <class Config, class Layout>
struct RatedConfig {
  Config config;
  Layout layout;
  double us = 0;
  bool serves_bucket = false;  ///< Set for the best option of each kernel that M's bucket uses untuned.
};

/// Every configuration worth trying. First is the best one whose kernel serves M's bucket; the others follow, quickest
/// first by the cost model.
template <class Problem, class Option = typename Problem::Option>
std::vector<Option> ranked_options(const Problem& problem) {
  std::vector<Option> options;
  for (const auto& variant : variants_of(problem))
    std::ranges::copy(options_of(problem, variant), std::back_inserter(options));
  if (options.empty()) return options;
  std::ranges::stable_sort(options, {}, &Option::us);
  for (const auto& variant : variants_for_bucket(problem)) {
    const auto quickest = std::ranges::find_if(options, [&](const Option& option) { return variant == option.config; });
    if (quickest != options.end()) quickest->serves_bucket = true;
  }
  const auto best = std::ranges::find_if(options, &Option::serves_bucket);
  if (best != options.end()) std::rotate(options.begin(), best, best + 1);
  std::ranges::copy(neighbours_of(problem, options.front()), std::back_inserter(options));
  std::ranges::stable_sort(options.begin() + 1, options.end(), {}, &Option::us);
  return options;
}

template <class Problem>
plan::Offer offer_of(Problem described) {
  const auto problem = std::make_shared<const Problem>(std::move(described));
  const auto candidate_of = [=](const typename Problem::Option& option) {
    return plan::Candidate{.kernel = name_of(option.config, option.layout),
                           .estimated_us = option.us,
                           .state_bytes = problem->state_bytes(),
                           .serves_bucket = option.serves_bucket,
                           .takes_fewer_rows = problem->takes_fewer_rows(),
                           .source = [=] { return generate(*problem, option.config, option.layout); },
                           .load = [=] { return load(*problem, option.config, option.layout); }};
  };
  plan::Offer offer;
  for (const auto& option : ranked_options(*problem)) offer.candidates.push_back(candidate_of(option));
  offer.unlisted = [=](std::string_view kernel) {
    const auto option = option_named(*problem, kernel);
    return option ? std::optional(candidate_of(*option)) : std::nullopt;
  };
  if (offer.candidates.empty())
    offer.refusal = "no tile of the tuned kernels has room for these groups and this epilogue";
  return offer;
}

}  // namespace fusemm::native
