#include <algorithm>
#include <memory>

#include "backends/native/attention/launch.h"
#include "backends/native/kernels.h"
#include "kernels/attention/problem.cuh"
#include "support/text.h"

namespace fusemm::native {
namespace {

bool is_float(const plan::Access& access) { return access.dtype == DType::F32 || ir::is_half(access.dtype); }

std::string refusal_of(const plan::Attention& a, const plan::Request& request) {
  constexpr int64_t kMostKeys = 1 << 29;
  constexpr double kMostUnits = 1 << 30;
  const DType query = a.query.dtype, cache = a.keys.dtype;
  if (request.target.capability < 80) return format("it needs sm_80 or later, not {}", request.target.name());
  if (a.head_size != 64 && a.head_size != 128 && a.head_size != 256) {
    return format("the head size is {}, not 64, 128 or 256", a.head_size);
  }
  const bool suits_cache = query == DType::E4M3 || query == cache || (cache == DType::E4M3 && ir::is_half(query));
  if (!suits_cache || !(ir::is_half(cache) || cache == DType::E4M3)) {
    return format("the kernel takes no {} query with a {} cache", name_of(query), name_of(cache));
  }
  for (const auto* factors : {&a.score_factors, &a.value_factors}) {
    if (factors->size() > device::attention::kMostFactors || !std::ranges::all_of(*factors, is_float)) {
      return format("the kernel takes at most {} scales of each sort, in f32, bf16 or f16",
                    device::attention::kMostFactors);
    }
  }
  // The least tile has 8 rows, and padding adds no more units than there are blocks.
  const double units = static_cast<double>(a.requests * a.kv_heads) *
                       static_cast<double>(ceil_div(a.tokens * a.group, 8)) *
                       (static_cast<double>(a.capacity()) / device::attention::kUnitKeys + 32);
  if (a.capacity() > kMostKeys || a.pages > INT32_MAX || units > kMostUnits) {
    return "the requests have room for too many keys to count in 32 bits; split the batch";
  }
  return "";
}

}  // namespace

plan::Offer offer_attention(const plan::Attention& step, const plan::Request& request) {
  if (std::string refusal = refusal_of(step, request); !refusal.empty()) return plan::Offer::refuse(refusal);
  const auto has_runs = [&](const plan::Access& access, int run) {
    return access.stride(plan::Column) == 1 &&
           access.vector_width(plan::Column, request.buffers[access.buffer].alignment, run) == run;
  };
  const auto task = std::make_shared<const attention::Task>(
      attention::Task{step, has_runs(step.query, 2), has_runs(step.result, 4), request.target, request.pdl});
  plan::Offer offer;
  for (const attention::Config& config : attention::configurations(step, request.target)) {
    const int64_t publishers = config.cluster == 1 ? config.blocks : 0;
    offer.candidates.push_back({.kernel = name_of(config),
                                .estimated_us = estimate_us(step, config, request.target),
                                .scratch_bytes = 2 * tile_bytes(step, config) * publishers,
                                .state_bytes = 4 * publishers,
                                .source = [=] { return generate(*task, config); },
                                .load = [=] { return load(*task, config); }});
  }
  if (offer.candidates.empty()) offer.refusal = "no tile fits in the GPU's shared memory";
  return offer;
}

}  // namespace fusemm::native
