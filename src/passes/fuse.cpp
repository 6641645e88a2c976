// Fuses as much as it can, and then again with less for each matmul whose step turns out not to run.

#include "passes/fuse.h"

#include <algorithm>

#include "passes/merging/detach.h"
#include "passes/merging/merge.h"
#include "passes/packing/pack.h"
#include "passes/rewrite/expand.h"
#include "passes/rewrite/partial_sums.h"
#include "passes/rewrite/recognize/recognize.h"
#include "passes/rewrite/split_b.h"
#include "passes/rewrite/split_norms.h"
#include "passes/steps/steps.h"
#include "plan/features.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

struct Attempt {
  plan::Plan plan;
  std::vector<FusionGroup> dots;  // One for each matmul step, in order.
};

Attempt attempt(const SplitGraph& split, const FuseOptions& options, const FusionLimits& by_origin) {
  FusionLimits limits;
  for (const auto& [dot, origin] : split.origins) limits[dot] = limit_of(by_origin, origin);
  Planner planner(split.graph, options, limits);
  Attempt result;
  while (const auto task = planner.next_task()) {
    const FusionGroup* group = task->group == kNoGroup ? nullptr : &planner.schedule.groups[task->group];
    if (group == nullptr || !has_own_kernel(split.graph[group->anchor].op)) {
      add_map(planner, *task);
    } else if (ir::is_attention(split.graph[group->anchor].op)) {
      add_attention(planner, *task);
    } else if (split.graph[group->anchor].op == ir::Op::Scatter) {
      add_scatter(planner, *task);
    } else if (ir::is_routing(split.graph[group->anchor].op)) {
      add_route(planner, *task);
    } else {
      add_matmul(planner, *task);
      result.dots.push_back(*group);
    }
  }
  std::ranges::reverse(result.dots);
  result.plan = planner.finish();
  pack(result.plan, options);
  return result;
}

bool reduces_down_columns(const plan::Expression& epilogue) {
  return std::ranges::any_of(epilogue.values,
                             [](const plan::Value& value) { return value.block != 0 && value.axes != bit(Column); });
}

// The fusion limit under which the step has a better chance, if it needs one. `is_half` says that its matmul was cut.
std::optional<FusionLimit> tightened(FusionLimit limit, bool is_half, const plan::Step& step, const plan::Plan& plan,
                                     const FuseOptions& options) {
  const auto& matmul = std::get<plan::Matmul>(step.work);
  const bool has_blocks = plan::reduced_block(matmul.epilogue) != 0;
  const bool was_gated = !limit.why_single.empty();
  if (is_half && !matmul.paired_b && !was_gated) {
    limit.is_whole = true;
  } else if (matmul.paired_b && !plan::are_alike(matmul.b, *matmul.paired_b)) {
    limit.why_single = "It is not gated: the two weights differ in their types, scales or layouts.";
    limit.is_whole = true;
  } else if (reduces_down_columns(matmul.epilogue)) {
    limit.why_no_blocks = "It reduces no blocks: they lie across the tokens, not along the outputs.";
  } else {
    const bool can_yield = has_blocks || matmul.paired_b || (was_gated && limit.why_bare.empty());
    const bool may_lose_epilogue = options.has_fixed_epilogues && limit.why_bare.empty();
    if (!options.refusal || !(can_yield || may_lose_epilogue)) return std::nullopt;
    const auto [refusal, blames_epilogue] = options.refusal(step, plan);
    if (refusal.empty() || !(can_yield || blames_epilogue)) return std::nullopt;
    if (has_blocks) {
      limit.why_no_blocks = format("It reduces no blocks, as no back end would take it then. {}.", refusal);
    } else if (matmul.paired_b) {
      // A kernel may take the same weights at another token count, and all counts share one packing.
      const bool stays_split =
          options.has_paired_b && plan.buffers[matmul.b.data.buffer].role == plan::Buffer::Role::Packed;
      limit = {.why_single = format("It is not gated, as no back end would take it then. {}.", refusal),
               .is_whole = limit.is_whole || !stays_split};
    } else {
      limit.why_bare = format("It has no epilogue, as no back end would take it then. {}.", refusal);
    }
  }
  return limit;
}

// The new limits that an attempt calls for, by the matmuls of the graph before it was split.
FusionLimits review(const Attempt& attempt, const SplitGraph& split, const FuseOptions& options,
                    const FusionLimits& old) {
  std::map<NodeId, int> parts;
  for (const auto& [dot, origin] : split.origins) ++parts[origin];
  FusionLimits changed;
  auto group = attempt.dots.begin();
  for (const plan::Step& step : attempt.plan.steps) {
    if (!std::holds_alternative<plan::Matmul>(step.work)) continue;
    const NodeId origin = split.origins.at(group->anchor);
    if (const auto next = tightened(limit_of(old, origin), parts[origin] > 1, step, attempt.plan, options)) {
      changed[origin] = *next;
      if (group->partner && !next->why_single.empty()) changed[split.origins.at(*group->partner)] = *next;
    }
    ++group;
  }
  return changed;
}

}  // namespace

plan::Plan fuse(const ir::Graph& graph, const FuseOptions& options) {
  graph.verify_parameters();
  for (const int index : options.constants) {
    if (index < 0 || index >= std::ssize(graph.parameters())) {
      fail("there is no parameter {} to make constant: {} has {}", index, graph.name, graph.parameters().size());
    }
  }
  ir::Graph rewritten = join_partial_sums(recognize_attention(graph, options), options.constants);
  if (options.has_block_sums && options.estimate_us)
    rewritten = split_norms(rewritten, options.batch_invariant ? INT64_MAX : plan::kFewTokens);
  const ir::Graph expanded = expand(rewritten, options.batch_invariant);
  for (FusionLimits limits;;) {
    const SplitGraph split = split_paired_b(expanded, options, limits);
    Attempt next = attempt(split, options, limits);
    const FusionLimits changed = review(next, split, options, limits);
    if (changed.empty()) {
      merge_steps(next.plan, options);
      detach_epilogues(next.plan, options);
      return std::move(next.plan);
    }
    for (const auto& [dot, limit] : changed) limits[dot] = limit;
  }
}

}  // namespace fusemm::passes
