#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "plan/plan.h"
#include "plan/target.h"

namespace fusemm::passes {

/// Removes dead code and common subexpressions, folds scalar constants and applies exact identities.
/// The results keep every bit, the instructions keep their names, and unused parameters stay.
ir::Graph simplify(const ir::Graph& graph);

/// Why no back end takes a product.
struct Refusal {
  std::string reason;            ///< Empty if one does.
  bool blames_epilogue = false;  ///< A library would take it, but not keep the epilogue's numerics.
};

struct FuseOptions {
  plan::Target target;
  /// The indices of the parameters that are weights. Only prepare steps read them.
  std::vector<int> constants;
  /// Replaces the precision of every product of FP8 operands.
  std::optional<Precision> precision;
  /// Packs 4-bit weights K-major like all others, which is the only layout that the vendors' libraries read.
  bool plain_weights = false;
  /// Transposes operands into K-major for every product of s8 with an s32 result, however small.
  bool transposes_int8 = false;
  /// A product that is refused is fused with less, if it is gated, reduces blocks or has its epilogue blamed.
  std::function<Refusal(const plan::Step&, const plan::Plan&)> refusal;
};

/// Turns any graph, best a simplified one, into steps.
/// The plan's buffers start with one for each parameter, then one for each result, both in order.
plan::Plan fuse(const ir::Graph& graph, const FuseOptions& options);

/// The plan that gets a constant parameter back from the packed buffers, as its only result. It writes just the
/// elements that the prepare steps kept, and is empty if they kept none.
std::optional<plan::Plan> unpacking(const plan::Plan& plan, int parameter);

}  // namespace fusemm::passes
