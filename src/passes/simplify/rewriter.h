#pragma once

#include <map>
#include <optional>
#include <vector>

#include "host/scalar.h"
#include "ir/graph.h"
#include "passes/analysis/index.h"

namespace fusemm::passes {

/// A graph under construction in which every instruction is simplified as it is added, and equal ones are shared.
/// A rule sees simplified operands, and gives an instruction with the same bits or nothing.
class Rewriter {
 public:
  ir::Graph graph;

  ir::NodeId add(ir::Node node);
  /// Adds a matmul of slices in place of a slice of a matmul. That is worth it only if nothing else uses the matmul.
  ir::NodeId add_sliced_matmul(const ir::Node& slice);

 private:
  using Rewrite = std::optional<ir::NodeId>;

  /// A new instruction that takes the name of the one that it helps to replace.
  ir::NodeId derive(const ir::Node& from, ir::Op op, std::vector<ir::NodeId> operands, TensorType type = {},
                    ir::Attributes attributes = {});
  ir::NodeId spread(const ir::Node& like, ir::NodeId scalar);
  ir::NodeId intern(ir::Node node);
  /// The scalar that an instruction is or broadcasts.
  Rewrite scalar_of(ir::NodeId id) const;
  std::optional<host::Scalar> constant_of(ir::NodeId id) const;
  /// `tabulate`, once for each instruction.
  const Index& table_of(ir::NodeId id);

  // In rewrite_pointwise.cpp.
  bool is_neutral(ir::Op op, ir::NodeId id) const;
  bool is_non_negative(ir::NodeId id) const;
  Rewrite rewrite_pointwise(const ir::Node& node);
  Rewrite fold(const ir::Node& node);
  Rewrite compute_before_broadcast(const ir::Node& node);
  Rewrite apply_identity(const ir::Node& node);
  Rewrite make_clamp(const ir::Node& node);

  // In rewrite_movement.cpp.
  Rewrite rewrite_movement(const ir::Node& node);
  Rewrite rewrite_broadcast(const ir::Node& node);
  Rewrite convert_after_moving(const ir::Node& node);
  Rewrite repeat_instead_of_gathering(const ir::Node& node);
  Rewrite convert_after_gathering(const ir::Node& node);
  Rewrite slice_before_computing(const ir::Node& node);

  std::map<std::vector<int64_t>, std::vector<ir::NodeId>> known_;
  std::map<ir::NodeId, Index> tables_;
  int depth_ = 0;
};

}  // namespace fusemm::passes
