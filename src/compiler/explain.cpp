#include "compiler/explain.h"

#include "compiler/formula.h"
#include "compiler/placement.h"
#include "compiler/schedule.h"
#include "ir/public.h"

namespace fusemm {
namespace compiler {
namespace {

/// The part that all of a job's calls share.
Explanation::Step describe(const Job& job, const plan::Target& target) {
  const auto& [backend, candidate] = job.choice.leader();
  const auto [batch, m, n] = job.task.extent();
  const plan::Floor floor = plan::floor_of(job.task.step, target);
  const std::string bound = floor.compute_us > floor.memory_us ? "compute" : "memory";
  return {.kind = job.task.kind(),
          .backend = backend,
          .kernel = candidate.kernel,
          .declined = job.choice.declined(),
          .caveat = candidate.caveat,
          .batch = batch,
          .m = m,
          .n = n,
          .k = job.task.depth(),
          .bytes = floor.bytes,
          .flops = floor.flops,
          .floor_us = floor.us(),
          .bound = target.is_cpu() ? "" : bound,
          .estimated_us = candidate.estimated_us,
          .tuned = job.choice.is_tuned()};
}

Explanation::Step with_names(Explanation::Step described, const plan::Step& step, const plan::Plan& plan) {
  described.fused = step.fused;
  described.notes = step.notes;
  described.formulas = formulas_of(expression_of(step), plan);
  if (const auto* matmul = std::get_if<plan::Matmul>(&step.work)) described.operands = operands_of(*matmul, plan);
  return described;
}

}  // namespace

Explanation explanation_of(const Lowering& lowering) {
  const plan::Plan& plan = lowering.plan;
  const plan::Target& target = lowering.platform.target;
  Explanation explanation{.name = lowering.graph.name,
                          .target = target.name(),
                          .card = target.card,
                          .workspace_bytes = place(lowering, lowering.steps).workspace_bytes,
                          .packed_bytes = StaticLayout(plan).packed_bytes,
                          .warnings = lowering.warnings};
  std::vector<Explanation::Step> jobs;
  for (const Job& job : lowering.jobs) jobs.push_back(describe(job, target));
  for (std::size_t i = 0; i < plan.prepare.size(); ++i) {
    explanation.prepare.push_back(with_names(jobs[lowering.prepare[i].job], plan.prepare[i], plan));
  }
  for (std::size_t i = 0; i < plan.steps.size(); ++i) {
    explanation.steps.push_back(with_names(jobs[lowering.steps[i].job], plan.steps[i], plan));
  }

  for (ir::NodeId id = 0; id < lowering.graph.size(); ++id) {
    const ir::Node& node = lowering.graph[id];
    explanation.instructions.push_back({node.name, std::string(ir::name_of(node.op)), node.type, node.operands});
  }
  for (const ir::Result& result : lowering.graph.results()) explanation.results.push_back(result.node);
  return explanation;
}

}  // namespace compiler

Explanation explain(const Graph& graph, const Options& options) {
  return compiler::explanation_of(compiler::lower(ir_of(graph), options, compiler::platform_to_plan_for(options)));
}

}  // namespace fusemm
