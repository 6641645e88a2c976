#include "passes/merging/merge.h"

#include <algorithm>

#include "passes/merging/footprint.h"
#include "passes/merging/routes.h"
#include "passes/merging/sections.h"
#include "plan/features.h"

namespace fusemm::passes {
namespace {

using plan::BufferId;
using plan::Step;

// Beyond this a matmul takes so long that no launch matters.
constexpr int64_t kMostTokens = 512;

bool has_norm(const Step& step) {
  const auto sums_rows = [](const plan::Value& value) {
    return value.kind == plan::Value::Kind::Reduce && value.op == ir::Op::Add && value.block == 0;
  };
  const auto* map = std::get_if<plan::Map>(&step.work);
  return map != nullptr && std::ranges::any_of(map->body.values, sums_rows);
}

class Merger {
 public:
  Merger(plan::Plan& plan, const FuseOptions& options)
      : plan_(plan), steps_(plan.steps), options_(options), is_merged_(steps_.size()), users_(plan.buffers.size()) {
    for (Step& step : steps_) {
      for (const BufferId id : Footprint(step).touched) ++users_[id];
    }
  }

  void run() {
    // Prologues serve a decoder layer's long chain. A lone MLP was faster with its map, behind which weights load.
    const bool is_layer = std::ranges::any_of(steps_, has_norm);
    for (int i = 0; i < std::ssize(steps_); ++i) {
      const auto* matmul = std::get_if<plan::Matmul>(&steps_[i].work);
      if (matmul == nullptr || matmul->batch != 1 || matmul->expert_rows) continue;
      if (matmul->m > kMostTokens && !options_.batch_invariant) continue;
      const bool takes_prologue = is_layer && matmul->m <= plan::kFewTokens;
      extend_epilogue(i);
      if (takes_prologue) add_prologue(i);
    }
    // Second, since a sum of rows that a norm follows is better off in the next matmul's prologue.
    for (int i = 0; i < std::ssize(steps_); ++i) {
      const auto* matmul = std::get_if<plan::Matmul>(&steps_[i].work);
      if (matmul == nullptr || !matmul->shares_rows() || matmul->m > plan::kFewChoices) continue;
      if (add_combine(i)) add_prologue(i);
    }
    remove_merged(steps_, is_merged_);
  }

 private:
  // All the maps or none: only together do they spare the matmul from writing its plain result.
  void extend_epilogue(int host) {
    Step merged = steps_[host];
    auto& matmul = std::get<plan::Matmul>(merged.work);
    std::vector<int> maps;
    std::vector<Footprint> passed;
    std::map<BufferId, int> inner_users;
    for (int i = host + 1; i < std::min<int>(host + kStepsSearched, steps_.size()); ++i) {
      if (is_merged_[i]) continue;
      const Footprint footprint(steps_[i]);
      const auto* map = std::get_if<plan::Map>(&steps_[i].work);
      std::optional<plan::Expression> epilogue;
      // Blocks run in any order, so a scatter must stay behind all that reads or writes its buffer.
      if (map != nullptr && !footprint.feeds(Footprint(merged)) && footprint.commutes_with(passed)) {
        epilogue = absorb(matmul, *map, plan_.buffers);
      }
      if (!epilogue) {
        passed.push_back(footprint);
        continue;
      }
      matmul.epilogue = *std::move(epilogue);
      add_names(merged, steps_[i]);
      maps.push_back(i);
      for (const BufferId id : footprint.touched) ++inner_users[id];
    }
    if (maps.empty()) return;
    for (const BufferId id : Footprint(steps_[host]).touched) ++inner_users[id];
    std::erase_if(matmul.epilogue.stores, [&](const plan::Store& store) {
      const BufferId id = store.access.buffer;
      return plan_.buffers[id].role == plan::Buffer::Role::Temporary && users_[id] == inner_users[id];
    });
    matmul.epilogue = matmul.epilogue.pruned();
    // An epilogue that fusion could have made itself was left apart for a reason.
    if (plan::reach_of(matmul.epilogue) == 0) return;
    // An epilogue rounds otherwise than a map does, which a prologue and a combine do not.
    adopt(host, std::move(merged), maps, /*at_any_cost=*/options_.batch_invariant);
  }

  void add_prologue(int host) {
    const auto& matmul = std::get<plan::Matmul>(steps_[host].work);
    std::vector<Footprint> passed;
    for (int i = host - 1; i >= std::max(host - kStepsSearched, 0); --i) {
      if (is_merged_[i]) continue;
      const Footprint footprint(steps_[i]);
      if (!footprint.written.contains(matmul.a.data.buffer)) {
        passed.push_back(footprint);
        continue;
      }
      const auto* map = std::get_if<plan::Map>(&steps_[i].work);
      if (map == nullptr || !plan::can_precede(*map, matmul) || !footprint.commutes_with(passed)) return;
      Step merged{.work = matmul, .fused = steps_[i].fused, .notes = steps_[host].notes};
      std::get<plan::Matmul>(merged.work).prologue = *map;
      add_names(merged, steps_[host]);
      return adopt(host, std::move(merged), {i});
    }
  }

  bool add_combine(int host) {
    const auto& matmul = std::get<plan::Matmul>(steps_[host].work);
    const Footprint own(steps_[host]);
    std::vector<Footprint> passed;
    for (int i = host + 1; i < std::min<int>(host + kStepsSearched, steps_.size()); ++i) {
      if (is_merged_[i]) continue;
      const Footprint footprint(steps_[i]);
      if (!own.feeds(footprint)) {
        passed.push_back(footprint);
        continue;
      }
      const auto* map = std::get_if<plan::Map>(&steps_[i].work);
      if (map == nullptr || map->rows > plan::kFewTokens || !plan::can_combine(*map, matmul) ||
          !footprint.commutes_with(passed)) {
        return false;
      }
      Step merged = steps_[host];
      std::get<plan::Matmul>(merged.work).combine = *map;
      add_names(merged, steps_[i]);
      adopt(host, std::move(merged), {i});
      return is_merged_[i];
    }
    return false;
  }

  // Estimates know nothing of how a small kernel breaks the overlap of its neighbours, which weighs most with few
  // tokens. So there a merged step needs only to come close.
  void adopt(int host, Step merged, const std::vector<int>& maps, bool at_any_cost = false) {
    constexpr double kMarginUs = 3, kMarginShare = 0.25;
    const std::optional<double> merged_us = options_.estimate_us(merged, plan_);
    if (!merged_us) return;
    double apart_us = options_.estimate_us(steps_[host], plan_).value_or(*merged_us);
    for (const int i : maps) apart_us += options_.estimate_us(steps_[i], plan_).value_or(0);
    const auto& matmul = std::get<plan::Matmul>(merged.work);
    if (matmul.m <= plan::kFewTokens || matmul.combine) apart_us += kMarginUs + kMarginShare * apart_us;
    if (*merged_us > apart_us && !at_any_cost) return;
    steps_[host] = std::move(merged);
    for (const int i : maps) is_merged_[i] = true;
  }

  plan::Plan& plan_;
  std::vector<Step>& steps_;
  const FuseOptions& options_;
  std::vector<bool> is_merged_;
  std::vector<int> users_;  // For each buffer, the steps that touched it before any was merged.
};

}  // namespace

void merge_steps(plan::Plan& plan, const FuseOptions& options) {
  if (!options.estimate_us) return;
  Merger(plan, options).run();
  merge_routes(plan, options);
}

}  // namespace fusemm::passes
