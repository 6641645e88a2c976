#include "backends/native/backend.h"

#include <algorithm>

#include "backends/native/attention/limits.h"
#include "backends/native/gemm/common/packing.h"
#include "backends/native/gemm/sm80/problem.h"
#include "backends/native/kernels.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

plan::Offer ranked(plan::Offer offer) {
  std::ranges::stable_sort(offer.candidates, {}, &plan::Candidate::estimated_us);
  return offer;
}

const plan::Matmul& matmul_of(const plan::Request& request) { return std::get<plan::Matmul>(request.step.work); }

plan::Family tuned_family(std::vector<std::string_view> kernels, plan::Backend offer) {
  return {.kernels = std::move(kernels),
          .offer = offer,
          .packing = narrow_packing,
          .transposes = plan::repays_transposing,
          .has_paired_b = true,
          .has_block_sums = true};
}

plan::Family sm90_family() {
  return tuned_family({"tiled", "streamed"},
                      [](const plan::Request& request) { return offer_sm90(matmul_of(request), request); });
}

plan::Family sm80_family() {
  plan::Family family = tuned_family({"mma"}, [](const plan::Request& request) {
    const bool is_named = !request.kernel.empty() && std::string_view("mma").starts_with(request.kernel.substr(0, 3));
    // Hopper has faster kernels, so there it would only slow planning and tuning down.
    return request.target.is_hopper() && !is_named ? plan::Offer() : offer_sm80(matmul_of(request), request);
  });
  family.packing = sm80::packing;
  family.transposes = sm80::transposes;
  return family;
}

plan::Family portable_family() {
  return {{"portable"},
          [](const plan::Request& request) { return ranked(offer_portable(matmul_of(request), request)); }};
}

}  // namespace

std::vector<plan::Family> families(const plan::Target& target) {
  if (target.is_hopper()) return {sm90_family(), sm80_family(), portable_family()};
  return {sm80_family(), portable_family()};
}

std::string attention_refusal(const ir::AttentionSizes& sizes, int64_t score_factors) {
  return attention::refusal_of(sizes, score_factors);
}

plan::Offer offer(const plan::Request& request) {
  if (request.target.is_cpu()) return plan::Offer::refuse("it needs a GPU");
  if (const auto* map = std::get_if<plan::Map>(&request.step.work)) return ranked(offer_map(*map, request));
  if (const auto* attention = std::get_if<plan::Attention>(&request.step.work))
    return offer_attention(*attention, request);
  if (const auto* route = std::get_if<plan::Route>(&request.step.work)) return offer_route(*route, request);
  // The tuned kernels would take one such row, and no more.
  const plan::Matmul& matmul = matmul_of(request);
  if (request.batch_invariant && matmul.k * bits_of(matmul.a.data.dtype) % (8 * kCopyAlignment) != 0) {
    plan::Offer own = portable_family().offer(request);
    for (plan::Candidate& candidate : own.candidates)
      candidate.caveat = format("the rows of the first operand are not a multiple of {} bytes long", kCopyAlignment);
    return own;
  }
  plan::Offer all;
  std::vector<std::string> refusals;
  for (const plan::Family& family : families(request.target)) {
    plan::Offer own = family.offer(request);
    if (!own.refusal.empty() && std::ranges::count(refusals, own.refusal) == 0) refusals.push_back(own.refusal);
    for (plan::Candidate& candidate : own.candidates) {
      candidate.caveat = join(refusals, "; ");
      all.candidates.push_back(std::move(candidate));
    }
    if (own.unlisted) {
      all.unlisted = [earlier = all.unlisted, find = own.unlisted](std::string_view kernel) {
        auto found = earlier ? earlier(kernel) : std::nullopt;
        return found ? found : find(kernel);
      };
    }
    // Another family's kernel sums in another order, so it may not stand in for one that fails to load.
    if (request.batch_invariant && request.kernel.empty() && !all.candidates.empty()) break;
  }
  if (all.candidates.empty()) all.refusal = join(refusals, "; ");
  return all;
}

}  // namespace fusemm::native
