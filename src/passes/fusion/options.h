#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/attention.h"
#include "ir/graph.h"
#include "plan/packing.h"

namespace fusemm::passes {

/// Why no back end takes a matmul.
struct Refusal {
  std::string reason;            ///< Empty if one does.
  bool blames_epilogue = false;  ///< A library would take it, but not keep the epilogue's numerics.
};

/// Fusion knows no GPU and no back end. All that it needs of them comes through these; plan/family.h is the source.
struct FuseOptions {
  /// The indices of the parameters that are weights. Only prepare steps read them.
  std::vector<int> constants;
  /// Replaces the precision of every matmul of FP8 operands.
  std::optional<Precision> precision;
  /// The layout of a constant weight, if it is not K-major.
  std::function<std::optional<plan::Packing>(const plan::WeightUse&)> packing;
  /// Whether an operand that is neither constant nor K-major is to be transposed on every run.
  std::function<bool(const plan::Matmul&, const plan::Access&)> transposes;
  /// Whether attention that a graph spells out is to become the operation. Without this, all is.
  std::function<bool(const ir::AttentionSizes&, int64_t score_factors)> takes_attention;
  /// Some kernel multiplies by a paired B, if not at every token count.
  bool has_paired_b = false;
  /// Some kernel's epilogue sums runs of columns.
  bool has_block_sums = false;
  /// Even a plain pointwise epilogue may be refused.
  bool has_fixed_epilogues = false;
  /// A library may be so much faster than the kernels that fuse, that a map after it wins.
  bool may_detach_epilogues = false;
  /// Whatever changes a rounding must be decided alike for every count of rows.
  bool batch_invariant = false;
  /// A matmul that is refused is fused with less, if it is gated, reduces blocks or has its epilogue blamed.
  std::function<Refusal(const plan::Step&, const plan::Plan&)> refusal;
  /// A step's time on its best kernel, or nothing if it has none. Without this, no map is merged into a matmul.
  std::function<std::optional<double>(const plan::Step&, const plan::Plan&)> estimate_us;
};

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
