// A top-k or a sort, as a route step of one stage. merging/routes adds the others.

#include "passes/steps/dequantization.h"
#include "passes/steps/steps.h"

namespace fusemm::passes {
namespace {

// Views and exact conversions keep the order of the elements, so what lies behind them serves as well.
plan::Access read_rows(Planner& planner, Walker& walker, NodeId node, int64_t rows, int64_t columns) {
  const Frame frame = frame_of({1, rows, columns});
  const Piece whole{node, frame[Row] * columns + frame[Column]};
  const Piece source = walker.peel(whole);
  if (auto access = planner.read(source.node, /*is_prepare=*/false, "").access(source.index)) return *access;
  return planner.write_out(node, "").access(whole.index).value();
}

}  // namespace

void add_route(Planner& planner, const Task& task) {
  const NodeId id = planner.schedule.groups[task.group].anchor;
  const ir::Node& node = planner.graph[id];
  const TensorType& operand = planner.graph[node.operands[0]].type;
  const int64_t columns = operand.shape.back(), rows = operand.elements() / columns;
  Walker walker(planner);
  const plan::Access input = read_rows(planner, walker, node.operands[0], rows, columns);
  const plan::Access result = task.writes[0].storage.access(planner.schedule.placements[id].home).value();
  plan::Route route;
  if (node.op == ir::Op::TopK) {
    route.stages = {plan::TopK{rows, columns, node.type.shape.back(), input, result}};
  } else {
    route.stages = {plan::Sort{rows, columns, node.type.elements() - ir::kRouteTables * rows * columns, input, result}};
  }
  walker.passed.insert(id);
  planner.add_step({.work = std::move(route)}, /*is_prepare=*/false, walker.passed);
}

}  // namespace fusemm::passes
