#include "passes/steps/expert_rows.h"

#include "passes/steps/lowering.h"
#include "support/text.h"

namespace fusemm::passes {

std::optional<plan::ExpertRows> read_expert_rows(Planner& planner, Walker& walker, const ir::Node& dot) {
  if (grouping_of(dot) == ir::Grouped::No) return std::nullopt;
  const ir::Node& counts = planner.graph[dot.operands[2]];
  const std::string note = format("{} is written out for {}, which groups its rows by it.", counts.name, dot.name);
  const auto read = [&](const Piece& piece) { return planner.read(piece.node, false, note).access(piece.index); };
  const Piece whole{dot.operands[2], Index::variable(Batch, counts.type.elements())};
  const Piece source = walker.peel(whole);
  std::optional<plan::Access> access;
  if (planner.graph[source.node].type.dtype == DType::S32) access = read(source);
  return plan::ExpertRows{access ? *access : read(whole).value(), grouping_of(dot) == ir::Grouped::Masked};
}

bool Lowering::is_own_batch(NodeId id, const Index& index) const {
  const ir::Node& node = graph_[planner_.traits[id].origin];
  if (node.op != ir::Op::RowGroups || group_ == kNoGroup) return false;
  const FusionGroup& group = planner_.schedule.groups[group_];
  const ir::Node& anchor = graph_[group.anchor];
  return grouping_of(anchor) == ir::Grouped::Contiguous && anchor.operands[2] == node.operands[0] &&
         index == frame[Row];
}

}  // namespace fusemm::passes
