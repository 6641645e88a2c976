#include "backends/native/backend.h"

#include <algorithm>

#include "backends/native/kernels.h"

namespace fusemm::native {
namespace {

plan::Offer ranked(plan::Offer offer) {
  std::ranges::stable_sort(offer.candidates, {}, &plan::Candidate::estimated_us);
  return offer;
}

}  // namespace

plan::Offer offer(const plan::Request& request) {
  if (request.target.is_cpu()) return plan::Offer::refuse("it needs a GPU");
  if (const auto* map = std::get_if<plan::Map>(&request.step.work)) return ranked(offer_map(*map, request));
  if (const auto* attention = std::get_if<plan::Attention>(&request.step.work))
    return ranked(offer_attention(*attention, request));
  const auto& matmul = std::get<plan::Matmul>(request.step.work);
  plan::Offer tuned = offer_sm90(matmul, request);
  plan::Offer portable = ranked(offer_portable(matmul, request));
  for (plan::Candidate& candidate : portable.candidates) {
    candidate.caveat = tuned.refusal;
    tuned.candidates.push_back(std::move(candidate));
  }
  tuned.refusal = tuned.candidates.empty() ? tuned.refusal + "; " + portable.refusal : "";
  return tuned;
}

}  // namespace fusemm::native
