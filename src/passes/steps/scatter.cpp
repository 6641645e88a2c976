// A scatter is a map over its new rows, into memory that already holds the old ones.

#include "passes/steps/lowering.h"
#include "passes/steps/steps.h"

namespace fusemm::passes {
namespace {

using ir::Op;

plan::Map write_rows(Lowering& lowering, const ir::Graph& graph, const ir::Node& scatter, const Storage& storage) {
  const NodeId updates = scatter.operands[1], indices = scatter.operands[2];
  const int64_t rows = scatter.type.shape[0];
  plan::Map map{graph[indices].type.elements(), scatter.type.elements() / rows};
  const Frame frame = frame_of(map.extent());
  Builder& builder = lowering.builder;
  const ValueId wanted = builder.cast(lowering.value(indices, frame[Row]), DType::S64);
  const ValueId row = builder.apply(Op::Clamp, {builder.compute(0), wanted, builder.compute(rows - 1)});
  const Index element = Builder::variable(row, rows) * map.columns + frame[Column];
  const Index offset = storage.view.offset(element, lowering.namer());
  const ValueId exists = builder.apply(Op::Equal, {row, wanted});
  builder.scatter(lowering.value(updates, frame[Row] * map.columns + frame[Column]), storage.buffer, storage.dtype,
                  offset, exists);
  map.body = builder.finish();
  return map;
}

}  // namespace

void add_scatter(Planner& planner, const Task& task) {
  const NodeId id = planner.schedule.groups[task.group].anchor;
  const ir::Node& scatter = planner.graph[id];
  const Storage& storage = task.writes[0].storage;
  if (planner.graph[scatter.operands[2]].type.elements() > 0) {
    Lowering lowering(planner, /*is_prepare=*/false);
    plan::Map map = write_rows(lowering, planner.graph, scatter, storage);
    lowering.computed.insert(id);
    planner.add_step({.work = std::move(map)}, /*is_prepare=*/false, lowering.computed);
  }
  planner.initialize(storage, scatter.operands[0], id);
}

}  // namespace fusemm::passes
