#pragma once

#include "passes/rewrite/recognize/arrangement.h"
#include "passes/rewrite/recognize/spelling.h"

namespace fusemm::passes {

/// What the digits of a line stand for.
struct Roles {
  Digits request, token, kv_head, group;
};

/// Tells the digits apart by what depends on them: the lengths, the starts and the `page_table` on the request, the
/// cache also on the KV head, and only the mask on the token.
std::optional<Roles> roles_in(const ir::Graph& graph, const Spelling& spelling, const std::optional<Place>& page_table);

}  // namespace fusemm::passes
