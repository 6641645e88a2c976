#include "compiler/lowering.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <unordered_map>

#include "compiler/explain/page.h"
#include "compiler/fusion_options.h"
#include "compiler/units.h"
#include "fusemm/tune.h"
#include "ir/layout.h"
#include "passes/fuse.h"
#include "passes/packing/hoist.h"
#include "passes/simplify/simplify.h"
#include "plan/verify.h"
#include "support/text.h"

namespace fusemm::compiler {
namespace {

std::string description_of(const plan::Step& step, const Task& task) {
  const auto [batch, m, n] = task.extent();
  const std::string sizes = sizes_text(task.kind(), batch, m, n, task.k());
  return format("the {} ({}){}", task.kind(), sizes, step.fused.empty() ? "" : " that ends in " + step.fused.back());
}

std::vector<std::vector<int>> weights_of(const ir::Graph& graph, const Options& options) {
  std::vector<std::vector<int>> weights = options.weights;
  if (const std::set constants(options.constants.begin(), options.constants.end()); !constants.empty()) {
    if (!weights.empty()) fail("the options name both constants and weights; list the constants as one of the weights");
    weights.emplace_back(constants.begin(), constants.end());
  }
  for (std::set<int> seen; const int index : std::views::join(weights)) {
    if (index < 0 || index >= graph.parameters().size()) {
      fail("constant {} is not a parameter: the program has {}", index,
           count_text(std::ssize(graph.parameters()), "parameter"));
    }
    if (!seen.insert(index).second) fail("parameter {} is listed twice among the weights", index);
  }
  return weights;
}

// More than any GPU has, and so little that no sum of sizes overflows.
void check_bytes(std::string_view name, int64_t bytes) {
  constexpr int64_t kMaxStoredBytes = int64_t{1} << 40;
  if (bytes > kMaxStoredBytes)
    fail("{} takes {} bytes of memory; the limit for a tensor is 1 TiB", printable(name), bytes);
}

// Before fusion, whose own arithmetic on sizes needs some room.
void check_interface(const ir::Graph& graph) {
  const auto check = [](const ir::Node& node, const Layout& layout) {
    check_bytes(format("{} ({})", node.name, to_string(node.type)), ir::span_bytes(node.type, layout));
  };
  for (const ir::NodeId id : graph.parameters()) check(graph[id], graph[id].get<ir::ParameterAttributes>().layout);
  for (const auto& [id, layout] : graph.results()) check(graph[id], layout);
}

void check_strict(const plan::Plan& plan) {
  const auto is_map = [](const plan::Step& step) { return std::holds_alternative<plan::Map>(step.work); };
  const auto first = std::ranges::find_if(plan.steps, is_map);
  if (first == plan.steps.end()) return;
  constexpr std::size_t kNamesShown = 8;
  const std::span names = std::span(first->fused).first(std::min(first->fused.size(), kNamesShown));
  fail("strict: {} left outside a matmul, attention or routing. Step {} {}{}{}{}",
       count_text(std::ranges::count_if(plan.steps, is_map), "step"), first - plan.steps.begin() + 1,
       names.empty() ? "is a copy" : "computes " + join(names), first->fused.size() > kNamesShown ? " and more" : "",
       first->notes.empty() ? "" : ": ", join(first->notes, " "));
}

std::string reasons_against(const Choice& choice, const Platform& platform) {
  std::vector<std::string> reasons;
  for (const auto& [backend, reason] : choice.declined()) {
    const bool was_asked = std::ranges::find(platform.backends, backend, &Backend::name)->exclusion != reason;
    if (was_asked) reasons.push_back(format("{}: {}", backend, reason));
  }
  return join(reasons, ". ");
}

plan::Plan fuse_for(const Platform& platform, const ir::Graph& graph, const Options& options) {
  std::unordered_map<std::string, Choice> choices;
  const auto choice_for = [&](const plan::Step& step, const plan::Plan& plan) -> const Choice& {
    std::vector<plan::BufferId> buffers;
    const Task task = isolate(step, plan, buffers);
    const plan::Pdl pdl{.is_on = options.overlap};
    return choices
        .try_emplace(task.identity(), task, platform.target, platform.backends, options.kernel, pdl,
                     options.batch_invariant)
        .first->second;
  };
  passes::FuseOptions fusion = fusion_options(platform, options);
  fusion.refusal = [&](const plan::Step& step, const plan::Plan& plan) -> passes::Refusal {
    const Choice& choice = choice_for(step, plan);
    if (!choice.contenders().empty()) return {};
    return {reasons_against(choice, platform), choice.blames_epilogue()};
  };
  fusion.estimate_us = [&](const plan::Step& step, const plan::Plan& plan) {
    const Choice& choice = choice_for(step, plan);
    return choice.contenders().empty() ? std::nullopt : std::optional(choice.best().candidate.estimated_us);
  };
  return passes::fuse(graph, fusion);
}

plan::Pdl pdl_of(std::size_t step, std::size_t steps, bool has_neighbours, const Options& options) {
  return {.is_on = options.overlap,
          .has_neighbours = has_neighbours,
          .starts_early = options.overlap && (options.overlap_neighbours || step > 0),
          .triggers_early = options.overlap && (options.overlap_neighbours || step + 1 < steps)};
}

std::vector<Call> add_jobs(Lowering& lowering, const std::vector<plan::Step>& steps, const Options& options) {
  const Platform& platform = lowering.platform;
  std::map<std::tuple<std::string, bool, bool>, int> known_jobs;
  std::vector<Call> calls(steps.size());
  const auto matmuls = std::ranges::count_if(
      steps, [](const plan::Step& step) { return std::holds_alternative<plan::Matmul>(step.work); });
  for (std::size_t i = 0; i < steps.size(); ++i) {
    Task task = isolate(steps[i], lowering.plan, calls[i].buffers);
    const plan::Pdl pdl = pdl_of(i, steps.size(), matmuls > 1, options);
    const auto [known, is_new] = known_jobs.try_emplace({task.identity(), pdl.starts_early, pdl.triggers_early},
                                                        static_cast<int>(lowering.jobs.size()));
    calls[i].job = known->second;
    if (!is_new) continue;
    Choice choice(task, platform.target, platform.backends, options.kernel, pdl, options.batch_invariant);
    std::string description = description_of(steps[i], task);
    lowering.jobs.push_back({std::move(task), std::move(choice), std::move(description)});
    require_contender(lowering.jobs.back(), platform);
  }
  return calls;
}

void apply_records(Lowering& lowering) {
  std::shared_ptr<const Records> records;
  try {
    records = read_records(tuning_file());
  } catch (const Error& error) {
    lowering.warnings.push_back(format("{}; going on without its records", error.what()));
    return;
  }
  if (records->empty()) return;
  for (Job& job : lowering.jobs) {
    const auto record = records->find(record_key(job.task, lowering.platform.target));
    if (record != records->end()) job.choice.prefer(record->second);
  }
}

}  // namespace

Lowering lower(const ir::Graph& graph, Options options, Platform platform) {
  const std::vector<std::vector<int>> weights = weights_of(graph, options);
  options.constants.clear();
  std::ranges::copy(std::views::join(weights), std::back_inserter(options.constants));
  check_interface(graph);
  Lowering lowering{.platform = std::move(platform), .graph = passes::simplify(graph), .weights = weights};
  lowering.plan = fuse_for(lowering.platform, lowering.graph, options);
  for (const plan::Buffer& buffer : lowering.plan.buffers) check_bytes(buffer.name, buffer.bytes);
  for (const plan::Family& family : families_for(lowering.platform, options.kernel)) {
    if (!family.needs_stored_scales) continue;
    passes::hoist_scalars(lowering.plan, [&](const plan::Step& step, const plan::Plan& plan) {
      return !family.offer({step, plan.buffers, lowering.platform.target}).candidates.empty();
    });
  }
  plan::verify(lowering.plan);
  if (options.strict) check_strict(lowering.plan);

  // With PDL a kernel reads packed buffers early, and while packing they are still being written.
  lowering.prepare = add_jobs(lowering, lowering.plan.prepare, {.kernel = options.kernel, .overlap = false});
  lowering.steps = add_jobs(lowering, lowering.plan.steps, options);
  // A record holds for one bucket of token counts, and may name a kernel that sums in another order.
  if (options.use_tuning_records && !options.batch_invariant) apply_records(lowering);
  return lowering;
}

Lowering lower(plan::Plan plan, Platform platform) {
  Lowering lowering{.platform = std::move(platform), .plan = std::move(plan)};
  plan::verify(lowering.plan);
  lowering.steps = add_jobs(lowering, lowering.plan.steps, {.overlap = false});
  return lowering;
}

void require_contender(const Job& job, const Platform& platform) {
  if (job.choice.contenders().empty())
    fail("cannot run {}. {}", job.description, reasons_against(job.choice, platform));
}

}  // namespace fusemm::compiler
