#pragma once

#include <algorithm>
#include <set>
#include <span>

#include "plan/features.h"
#include "plan/visit.h"

// What all merging of steps shares.
namespace fusemm::passes {

/// How far from a step its parts are looked for.
inline constexpr int kStepsSearched = 16;

/// The buffers of a step, which tell what it may be moved past.
struct Footprint {
  std::set<plan::BufferId> touched, written;

  explicit Footprint(plan::Step& step) {
    plan::for_each_access(step, [&](const plan::Access& access) { touched.insert(access.buffer); });
    for (const plan::Access& access : plan::outputs_of(step)) written.insert(access.buffer);
  }

  bool feeds(const Footprint& other) const {
    return std::ranges::any_of(written, [&](plan::BufferId id) { return other.touched.contains(id); });
  }
  bool commutes_with(const Footprint& other) const { return !feeds(other) && !other.feeds(*this); }
  bool commutes_with(std::span<const Footprint> others) const {
    return std::ranges::all_of(others, [&](const Footprint& other) { return commutes_with(other); });
  }
};

inline void add_names(plan::Step& step, const plan::Step& later) {
  for (const std::string& name : later.fused) {
    if (std::ranges::count(step.fused, name) == 0) step.fused.push_back(name);
  }
}

inline void remove_merged(std::vector<plan::Step>& steps, const std::vector<bool>& is_merged) {
  std::vector<plan::Step> kept;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    if (!is_merged[i]) kept.push_back(std::move(steps[i]));
  }
  steps = std::move(kept);
}

}  // namespace fusemm::passes
