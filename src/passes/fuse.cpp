#include "passes/fuse.h"

#include "passes/steps.h"
#include "support/text.h"

namespace fusemm::passes {

plan::Plan fuse(const ir::Graph& graph, const FuseOptions& options) {
  graph.verify_parameters();
  for (const int index : options.constants) {
    if (index < 0 || index >= std::ssize(graph.parameters())) {
      fail("there is no parameter {} to make constant: {} has {}", index, graph.name, graph.parameters().size());
    }
  }
  const ir::Graph expanded = expand(graph);
  Planner planner(expanded, options);
  while (const auto task = planner.next_task()) {
    const bool is_product =
        task->group != kNoGroup && expanded[planner.schedule.groups[task->group].anchor].op == ir::Op::Dot;
    is_product ? add_matmul(planner, *task) : add_map(planner, *task);
  }
  plan::Plan plan = planner.finish();
  pack(plan, options);
  return plan;
}

}  // namespace fusemm::passes
