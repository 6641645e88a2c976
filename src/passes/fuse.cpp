// Fuses as much as it can, and then again with less for each product whose step turns out not to run.

#include "passes/fuse.h"

#include <algorithm>

#include "passes/gating.h"
#include "passes/recognize/recognize.h"
#include "passes/steps.h"
#include "plan/features.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

struct Attempt {
  plan::Plan plan;
  std::vector<Group> products;  // One for each matmul step, in order.
};

Attempt attempt(const Halved& halved, const FuseOptions& options, const Restraints& by_origin) {
  Restraints restraints;
  for (const auto& [product, origin] : halved.origins) restraints[product] = restraint_of(by_origin, origin);
  Planner planner(halved.graph, options, restraints);
  Attempt result;
  while (const auto task = planner.next_task()) {
    const Group* group = task->group == kNoGroup ? nullptr : &planner.schedule.groups[task->group];
    if (group == nullptr || !has_own_kernel(halved.graph[group->anchor].op)) {
      add_map(planner, *task);
    } else if (ir::is_attention(halved.graph[group->anchor].op)) {
      add_attention(planner, *task);
    } else {
      add_matmul(planner, *task);
      result.products.push_back(*group);
    }
  }
  std::ranges::reverse(result.products);
  result.plan = planner.finish();
  pack(result.plan, options);
  return result;
}

bool reduces_down_columns(const plan::Expression& epilogue) {
  return std::ranges::any_of(epilogue.values,
                             [](const plan::Value& value) { return value.block != 0 && value.axes != bit(Column); });
}

// The restraint under which the step has a better chance, if it needs one. `is_half` says that its product was cut.
std::optional<Restraint> tightened(Restraint restraint, bool is_half, const plan::Step& step, const plan::Plan& plan,
                                   const FuseOptions& options) {
  const auto& matmul = std::get<plan::Matmul>(step.work);
  const bool has_blocks = plan::reduced_block(matmul.epilogue) != 0;
  const bool was_gated = !restraint.why_single.empty();
  if (is_half && !matmul.second_b && !was_gated) {
    restraint.is_whole = true;
  } else if (matmul.second_b && !plan::are_alike(matmul.b, *matmul.second_b)) {
    restraint.why_single = "It is not gated: the two weights differ in their types, scales or layouts.";
    restraint.is_whole = true;
  } else if (reduces_down_columns(matmul.epilogue)) {
    restraint.why_no_blocks = "It reduces no blocks: they lie across the tokens, not along the outputs.";
  } else {
    const bool can_yield = has_blocks || matmul.second_b || (was_gated && restraint.why_bare.empty());
    // Where all back ends compete, the native one takes any plain epilogue.
    const bool may_lose_epilogue = options.plain_weights && restraint.why_bare.empty();
    if (!options.refusal || !(can_yield || may_lose_epilogue)) return std::nullopt;
    const auto [refusal, blames_epilogue] = options.refusal(step, plan);
    if (refusal.empty() || !(can_yield || blames_epilogue)) return std::nullopt;
    if (has_blocks) {
      restraint.why_no_blocks = format("It reduces no blocks, as no back end would take it then. {}.", refusal);
    } else if (matmul.second_b) {
      // The tuned kernels may take the same weights at another token count, and all counts share one packing.
      const bool keeps_halves = options.target.is_hopper() && !options.plain_weights &&
                                plan.buffers[matmul.b.data.buffer].role == plan::Buffer::Role::Packed;
      restraint = {.why_single = format("It is not gated, as no back end would take it then. {}.", refusal),
                   .is_whole = restraint.is_whole || !keeps_halves};
    } else {
      restraint.why_bare = format("It has no epilogue, as no back end would take it then. {}.", refusal);
    }
  }
  return restraint;
}

// The new restraints that an attempt calls for, by the products of the graph before it was halved.
Restraints review(const Attempt& attempt, const Halved& halved, const FuseOptions& options, const Restraints& old) {
  std::map<NodeId, int> parts;
  for (const auto& [product, origin] : halved.origins) ++parts[origin];
  Restraints changed;
  auto group = attempt.products.begin();
  for (const plan::Step& step : attempt.plan.steps) {
    if (!std::holds_alternative<plan::Matmul>(step.work)) continue;
    const NodeId origin = halved.origins.at(group->anchor);
    if (const auto next = tightened(restraint_of(old, origin), parts[origin] > 1, step, attempt.plan, options)) {
      changed[origin] = *next;
      if (group->twin && !next->why_single.empty()) changed[halved.origins.at(*group->twin)] = *next;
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
  const ir::Graph expanded = expand(join_partial_sums(recognize_attention(graph), options.constants));
  for (Restraints restraints;;) {
    const Halved halved = halve_products(expanded, options, restraints);
    Attempt next = attempt(halved, options, restraints);
    const Restraints changed = review(next, halved, options, restraints);
    if (changed.empty()) return std::move(next.plan);
    for (const auto& [product, restraint] : changed) restraints[product] = restraint;
  }
}

}  // namespace fusemm::passes
