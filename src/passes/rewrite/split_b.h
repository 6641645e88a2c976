#pragma once

#include <map>

#include "passes/fusion/options.h"

namespace fusemm::passes {

struct SplitGraph {
  ir::Graph graph;
  /// For each matmul, the one that it is in the original graph, or is half of.
  std::map<ir::NodeId, ir::NodeId> origins;
};

/// Where nothing but two alternating parts of a matmul is used, however long they are, makes a matmul of each part.
/// The pointwise work on the way is halved with it.
SplitGraph split_paired_b(const ir::Graph& graph, const FuseOptions& options, const FusionLimits& limits);

}  // namespace fusemm::passes
