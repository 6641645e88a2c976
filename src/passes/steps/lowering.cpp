#include "passes/steps/lowering.h"

#include "passes/steps/dequantization.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

using ir::Op;
using Kind = plan::Value::Kind;

// Whether combining with the initial value can change a reduction of `operand`.
bool initial_value_matters(const ir::Graph& graph, const ir::Node& reduce, const Traits& initial) {
  if (!initial.uniform) return true;
  const Op combiner = reduce.get<ir::ReduceAttributes>().combiner;
  if (*initial.uniform == host::identity_of(combiner, reduce.type.dtype)) return false;
  const bool is_amax = combiner == Op::Maximum && graph[reduce.operands[0]].op == Op::Abs;
  return !(is_amax && ir::is_float(reduce.type.dtype) && host::to_double(*initial.uniform) <= 0);
}

// Codes that the graph takes out of a parameter's words, as one load: packing can undo that, and not a mask and a
// shift.
std::optional<ValueId> load_field(Planner& planner, Builder& builder, const Piece& piece) {
  const DType dtype = planner.graph[piece.node].type.dtype;
  Walker walker(planner);
  const std::optional<Fields> fields = ir::is_integer(dtype) ? match_fields(walker, piece) : std::nullopt;
  if (!fields || !fields->are_integers() || fields->zero != 0 || planner.graph[fields->word.node].op != Op::Parameter)
    return std::nullopt;
  const Storage words = planner.read(fields->word.node, /*is_prepare=*/true, "");
  const Index word = words.view.offset(fields->word.index, builder.namer());
  const Index offset = word * (bits_of(words.dtype) / bits_of(fields->dtype)) + fields->position;
  return builder.cast(builder.load(words.buffer, fields->dtype, offset), dtype);
}

}  // namespace

NodeId Lowering::skip_reshapes(NodeId node) {
  const NodeId origin = planner_.traits[node].origin;
  while (node != origin && computed.insert(node).second) node = graph_[node].operands[0];
  return origin;
}

bool Lowering::is_own(NodeId node) const {
  const Placement& placement = planner_.placement(node, is_prepare_);
  return placement.has_home() && placement.group == group_;
}

bool Lowering::is_own_batch(NodeId id, const Index& index) const {
  const ir::Node& node = graph_[planner_.traits[id].origin];
  if (node.op != ir::Op::RowGroups || group_ == kNoGroup) return false;
  const FusionGroup& group = planner_.schedule.groups[group_];
  const ir::Node& anchor = graph_[group.anchor];
  return grouping_of(anchor) == ir::Grouped::Contiguous && anchor.operands[2] == node.operands[0] &&
         index == frame[Row];
}

bool Lowering::is_prepared(NodeId node) const {
  const Traits& traits = planner_.traits[node];
  return !is_prepare_ && traits.is_weight && !traits.is_dequantized && !is_view(graph_[node].op) &&
         !is_exact_conversion(graph_, graph_[node]);
}

bool Lowering::is_in_memory(NodeId node) const {
  const Traits& traits = planner_.traits[node];
  if (is_own(node)) return false;
  return is_prepared(node) || traits.is_deep || traits.is_shared ||
         planner_.placement(node, is_prepare_).is_materialized;
}

DType Lowering::working_type(NodeId node) const {
  const DType dtype = graph_[node].type.dtype;
  return ir::is_half(dtype) && !planner_.traits[node].keeps_rounding ? DType::F32 : dtype;
}

ValueId Lowering::value(NodeId node, const Index& index) {
  node = skip_reshapes(node);
  if (const auto found = known_.find({node, index}); found != known_.end()) return found->second;
  const ValueId result =
      is_in_memory(node) && !planner_.traits[node].uniform ? load(node, index) : compute(node, index);
  known_.emplace(std::pair(node, index), result);
  return result;
}

void Lowering::store(const Write& write, const Index& index, plan::Axes axes, int64_t block) {
  const NodeId node = skip_reshapes(write.node);
  const bool is_made_here = !is_prepared(node) && !planner_.placement(node, is_prepare_).has_home();
  builder.store(is_made_here ? compute(node, index) : value(node, index), write.storage.access(index).value(), axes,
                block);
}

void Lowering::store_at_home(const Write& write) {
  const Placement& placement = planner_.schedule.placements[planner_.traits[write.node].origin];
  const Index index = substitute(placement.home, frame);
  switch (placement.level) {
    case Level::Point: return store(write, index);
    case Level::Block: return store(write, index, plan::kAllAxes, planner_.schedule.groups[group_].block);
    case Level::Row: return store(write, index, plan::kAllAxes & ~bit(Column));
    case Level::Grid: return store(write, index, index.axes());
  }
}

ValueId Lowering::load(NodeId node, const Index& index) {
  const Traits& traits = planner_.traits[node];
  std::string note;
  if (traits.is_shared) note = format("{} is written out because it is needed at many places.", graph_[node].name);
  if (traits.is_deep) note = format("{} is written out to keep the kernel short.", graph_[node].name);
  const Storage storage = planner_.read(node, is_prepare_, note);
  return builder.load(storage.buffer, storage.dtype, storage.view.offset(index, namer_));
}

ValueId Lowering::compute(NodeId id, const Index& index) {
  const ir::Node& node = graph_[id];
  computed.insert(id);
  if (const auto& uniform = planner_.traits[id].uniform) return builder.constant(node.type.dtype, *uniform);
  if (is_view(node.op)) return value(node.operands[0], source_of(graph_, id, index, namer_));
  if (const auto nibble = is_prepare_ ? load_field(planner_, builder, {id, index}) : std::nullopt) return *nibble;
  switch (node.op) {
    case Op::Parameter:
    case Op::Constant: return load(id, index);
    case Op::Iota: {
      const Index along = project(node.type.shape, node.dimensions(), index, namer_);
      return builder.cast(builder.compute(along), node.type.dtype);
    }
    case Op::Pad: return pad(node, index);
    case Op::Concatenate: return concatenate(node, index);
    case Op::DynamicSlice: return dynamic_slice(node, index);
    case Op::DynamicUpdateSlice: return dynamic_update_slice(node, index);
    case Op::Gather: return gather(node, index);
    case Op::Dot:
    case Op::Attention:
    case Op::AttentionLogSumExp: return builder.cast(dots.at(id), working_type(id));
    case Op::Reduce: return reduce(id, index);
    case Op::RowGroups:
      return is_own_batch(id, index) ? builder.cast(builder.compute(frame[Batch]), DType::S32)
                                     : value(node.operands[1], index);
    default: return pointwise(id, index);
  }
}

ValueId Lowering::pointwise(NodeId id, const Index& index) {
  const ir::Node& node = graph_[id];
  std::vector<ValueId> operands;
  operands.reserve(node.operands.size());
  for (const NodeId operand : node.operands) operands.push_back(value(operand, index));
  if (node.op == Op::Convert) return builder.cast(operands[0], node.type.dtype);
  if (node.op == Op::Bitcast) return builder.apply(node.op, node.type.dtype, std::move(operands));
  if (ir::is_half(node.type.dtype)) {
    for (std::size_t i = node.op == Op::Select ? 1 : 0; i < operands.size(); ++i) {
      operands[i] = builder.cast(operands[i], working_type(id));
    }
  }
  return builder.apply(node.op, std::move(operands));
}

ValueId Lowering::reduce(NodeId id, const Index& index) {
  const ir::Node& node = graph_[id];
  const int64_t count = reduced_count(graph_, node);
  if (count == 0) return value(node.operands[1], 0);
  const DType dtype = ir::is_float(node.type.dtype) ? ir::promote(node.type.dtype, DType::F32) : node.type.dtype;
  ValueId total = builder.cast(count == 1 ? value(node.operands[0], index) : reduce_in_group(id, index, dtype), dtype);
  if (initial_value_matters(graph_, node, planner_.traits[node.operands[1]])) {
    const ValueId initial = builder.cast(value(node.operands[1], 0), dtype);
    total = builder.apply(node.get<ir::ReduceAttributes>().combiner, {total, initial});
  }
  return builder.cast(total, working_type(id));
}

ValueId Lowering::reduce_in_group(NodeId id, const Index& index, DType dtype) {
  const Placement& placement = planner_.schedule.placements[id];
  const FusionGroup& group = planner_.schedule.groups[group_];
  const Op combiner = graph_[id].get<ir::ReduceAttributes>().combiner;
  // In epilogues and grids a minimum is a maximum too, and over F32 unless it is over S64.
  const bool is_maximum = (placement.level == Level::Grid || !dots.empty()) && dtype != DType::S64;
  const Index source = substitute(placement.source, frame, namer_);
  const ValueId operand = builder.cast(value(graph_[id].operands[0], source), is_maximum ? DType::F32 : dtype);
  plan::Value total{.kind = Kind::Reduce, .dtype = dtype, .op = combiner, .operands = {operand}, .axes = bit(Column)};
  if (placement.level == Level::Grid) total.axes = plan::kAllAxes & ~index.axes();
  if (placement.level == Level::Block) {
    total.axes = frame[group.block_axis].axes();
    total.block = group.block;
  }
  if (!is_maximum) return builder.add(std::move(total));
  const auto mirror = [&](ValueId x) { return combiner == Op::Minimum ? builder.apply(Op::Negate, {x}) : x; };
  total.dtype = DType::F32;
  total.op = Op::Maximum;
  total.operands = {mirror(operand)};
  return mirror(builder.add(std::move(total)));
}

}  // namespace fusemm::passes
