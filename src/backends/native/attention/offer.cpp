#include <algorithm>
#include <memory>

#include "backends/native/attention/cost.h"
#include "backends/native/attention/launch.h"
#include "backends/native/attention/limits.h"
#include "backends/native/attention/search.h"
#include "backends/native/attention/source.h"
#include "backends/native/kernels.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

attention::Task task_of(const plan::Attention& step, const plan::Request& request) {
  const plan::Access& query = step.query;
  Emitter emitter(step.epilogue, step.result_extent(), request);
  EpilogueCode code = generate_attention_epilogue(emitter);
  return {step,
          query.vector_width(plan::Column, request.buffers[query.buffer].alignment, 8),
          std::move(code),
          emitter.arguments(),
          request.target,
          request.pdl,
          request.kernel.starts_with(attention::kTcgen05Prefix),
          request.batch_invariant};
}

plan::Candidate candidate_of(const std::shared_ptr<const attention::Task>& task, const attention::Config& config) {
  int64_t counters = config.cluster == 1 ? config.blocks : 0, tiles = 2 * counters;
  if (task->batch_invariant) {
    counters = sequences(*task, config);
    tiles = pieces_of(*task, config).room;
    if (tiles == counters) tiles = counters = 0;  // No sequence is cut.
  }
  return {.kernel = name_of(config),
          .estimated_us = estimate_us(*task, config),
          .scratch_bytes = tile_bytes(*task, config) * tiles,
          .state_bytes = 4 * counters,
          .caveat = task->wants_tcgen05
                        ? "this kernel has run only on a model of tensor memory, and the estimate is a guess"
                        : "",
          .source = [=] { return generate(*task, config); },
          .load = [=] { return load(*task, config); }};
}

}  // namespace

plan::Offer offer_attention(const plan::Attention& step, const plan::Request& request) {
  if (request.target.capability < 80)
    return plan::Offer::refuse(format("it needs sm_80 or later, not {}", request.target.name()));
  const std::string refusal = attention::refusal_of(step, std::ssize(step.score_factors));
  if (!refusal.empty()) return plan::Offer::refuse(refusal);
  const auto task = std::make_shared<const attention::Task>(task_of(step, request));
  if (task->wants_tcgen05 && !task->target.has_tensor_memory())
    return plan::Offer::refuse(format("tcgen05 needs sm_100 or sm_103, not {}", task->target.name()));
  plan::Offer offer;
  for (const attention::Config& config : configurations(*task)) offer.candidates.push_back(candidate_of(task, config));
  if (!request.batch_invariant) std::ranges::stable_sort(offer.candidates, {}, &plan::Candidate::estimated_us);
  offer.unlisted = [task](std::string_view name) {
    const std::optional<attention::Config> config = configuration_named(*task, name);
    return config ? std::optional(candidate_of(task, *config)) : std::nullopt;
  };
  if (offer.candidates.empty()) offer.refusal = why_none_fits(*task);
  return offer;
}

}  // namespace fusemm::native
