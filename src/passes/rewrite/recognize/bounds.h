#pragma once

#include "ir/attention.h"
#include "passes/rewrite/recognize/emitter.h"
#include "passes/rewrite/recognize/roles.h"

namespace fusemm::passes {

/// Gives the operation the lengths, the starts, the window and the ring with which it sees what the spelling does.
void add_bounds(Emitter& out, const Spelling& spelling, const Roles& roles, ir::AttentionOperands<NodeId>& operands,
                ir::AttentionParams& params);

}  // namespace fusemm::passes
