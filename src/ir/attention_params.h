#pragma once

#include <cstdint>

namespace fusemm::ir {

/// The scalar options of decode attention. The graph, the plan and the host share them.
struct AttentionParams {
  double scale = 1;
  double soft_cap = 0;   ///< Unless 0, a scaled score s becomes soft_cap * tanh(s / soft_cap).
  int64_t window = 0;    ///< Unless 0, a token sees only this many keys.
  bool is_ring = false;  ///< Key i lies at position i % capacity, so only the last `capacity` keys exist.

  bool operator==(const AttentionParams&) const = default;
};

/// Calls `visit(name, field)` for each, with the name that it has in HLO.
void for_each_param(auto& params, const auto& visit) {
  auto& [scale, soft_cap, window, is_ring] = params;
  visit("score_scale", scale);
  visit("soft_cap", soft_cap);
  visit("sliding_window", window);
  visit("is_ring", is_ring);
}

}  // namespace fusemm::ir
