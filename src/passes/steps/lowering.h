#pragma once

#include <map>
#include <set>

#include "passes/fusion/planner.h"
#include "passes/steps/builder.h"

namespace fusemm::passes {

/// Turns instructions into the scalar values of one step, lazily: an instruction is evaluated at the index at which
/// it is needed, down to loads.
class Lowering {
 public:
  Lowering(Planner& planner, bool is_prepare, int group = kNoGroup)
      : planner_(planner), graph_(planner.graph), is_prepare_(is_prepare), group_(group), namer_(builder.namer()) {}
  Lowering(const Lowering&) = delete;
  Lowering& operator=(const Lowering&) = delete;

  Builder builder;
  /// What the group's axes are in terms of the step's.
  Frame frame;
  /// In an epilogue: each matmul or result of attention, with the factors that left its operands.
  std::map<NodeId, ValueId> dots;
  std::set<NodeId> computed;

  /// An element of an instruction. A 16-bit float may come as an F32 that has not been rounded.
  ValueId value(NodeId node, const Index& index);
  void store(const Write& write, const Index& index, plan::Axes axes = plan::kAllAxes, int64_t block = 0);
  /// Stores an instruction that has its home in this step's group.
  void store_at_home(const Write& write);
  const Namer& namer() const { return namer_; }

 private:
  NodeId skip_reshapes(NodeId node);
  bool is_own(NodeId node) const;
  bool is_prepared(NodeId node) const;
  bool is_in_memory(NodeId node) const;
  DType working_type(NodeId node) const;
  ValueId load(NodeId node, const Index& index);
  ValueId compute(NodeId node, const Index& index);
  ValueId pointwise(NodeId node, const Index& index);
  ValueId reduce(NodeId node, const Index& index);
  ValueId reduce_in_group(NodeId node, const Index& index, DType dtype);

  // Whether this element of the instruction is the group of the row at which this step's matmul is.
  bool is_own_batch(NodeId node, const Index& index) const;

  // In movement.cpp.
  class Guard;
  ValueId choose(ValueId condition, ValueId yes, ValueId no);
  Index coordinate(const Shape& shape, int64_t dimension, const Index& index) const;
  Index clamped(NodeId integers, const Index& index, int64_t last);
  ValueId pad(const ir::Node& node, const Index& index);
  ValueId concatenate(const ir::Node& node, const Index& index);
  ValueId dynamic_slice(const ir::Node& node, const Index& index);
  ValueId dynamic_update_slice(const ir::Node& node, const Index& index);
  ValueId gather(const ir::Node& node, const Index& index);

  Planner& planner_;
  const ir::Graph& graph_;
  bool is_prepare_;
  int group_;
  Namer namer_;
  std::map<std::pair<NodeId, Index>, ValueId> known_;
};

}  // namespace fusemm::passes
