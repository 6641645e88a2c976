#pragma once

#include <map>
#include <vector>

#include "passes/analysis/traits.h"
#include "passes/fusion/options.h"

// Gate and up: two matmuls that share an operand, and whose results meet element by element.
namespace fusemm::passes {

struct Partner {
  ir::NodeId dot = 0;
  int shared_side = 0;
};

/// For each matmul that could share its step with another, that other.
std::map<ir::NodeId, Partner> find_partners(const ir::Graph& graph, const std::vector<Traits>& traits,
                                            const FusionLimits& limits);

/// Whether the operation only changes values or their order.
constexpr bool keeps_elements(ir::Op op) {
  return ir::is_pointwise(op) || op == ir::Op::Reshape || op == ir::Op::Transpose;
}

}  // namespace fusemm::passes
