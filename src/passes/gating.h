#pragma once

#include <map>
#include <vector>

#include "passes/fuse.h"
#include "passes/restraint.h"
#include "passes/traits.h"

// Gate and up: two products that share an operand, and whose results meet element by element.
namespace fusemm::passes {

struct Halved {
  ir::Graph graph;
  /// For each product, the one that it is in the original graph, or is half of.
  std::map<ir::NodeId, ir::NodeId> origins;
};

/// Where nothing but two alternating parts of a product is used, however long they are, makes a product of each part.
/// The pointwise work on the way is halved with it.
Halved halve_products(const ir::Graph& graph, const FuseOptions& options, const Restraints& restraints);

struct Twin {
  ir::NodeId product = 0;
  int shared_side = 0;
};

/// For each product that could share its step with another, that other.
std::map<ir::NodeId, Twin> find_twins(const ir::Graph& graph, const std::vector<Traits>& traits,
                                      const Restraints& restraints);

/// Whether the operation only changes values or their order.
constexpr bool keeps_elements(ir::Op op) {
  return ir::is_pointwise(op) || op == ir::Op::Reshape || op == ir::Op::Transpose;
}

}  // namespace fusemm::passes
