#pragma once

#include <map>
#include <string>

#include "ir/graph.h"

namespace fusemm::passes {

/// What a product does without, because a step with it could not run. Each reason is a sentence for `explain`.
struct Restraint {
  std::string why_no_blocks;  ///< Unless empty, its epilogue reduces no blocks.
  std::string why_single;     ///< Unless empty, it shares its step with no other product.
  std::string why_bare;       ///< Unless empty, it has no epilogue.
  bool is_whole = false;      ///< It is not cut into halves.
};

/// By product.
using Restraints = std::map<ir::NodeId, Restraint>;

inline const Restraint& restraint_of(const Restraints& restraints, ir::NodeId product) {
  static const Restraint kNone;
  const auto found = restraints.find(product);
  return found == restraints.end() ? kNone : found->second;
}

}  // namespace fusemm::passes
