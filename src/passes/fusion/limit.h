#pragma once

#include <map>
#include <string>

#include "ir/graph.h"

namespace fusemm::passes {

/// What a matmul does without, because a step with it could not run. Each reason is a sentence for `explain`.
struct FusionLimit {
  std::string why_no_blocks;  ///< Unless empty, its epilogue reduces no blocks.
  std::string why_single;     ///< Unless empty, it shares its step with no other matmul.
  std::string why_bare;       ///< Unless empty, it has no epilogue.
  bool is_whole = false;      ///< It is not cut into halves.
};

/// By matmul.
using FusionLimits = std::map<ir::NodeId, FusionLimit>;

inline const FusionLimit& limit_of(const FusionLimits& limits, ir::NodeId dot) {
  static const FusionLimit kNone;
  const auto found = limits.find(dot);
  return found == limits.end() ? kNone : found->second;
}

}  // namespace fusemm::passes
