#pragma once

#include <map>
#include <optional>

#include "passes/fusion/planner.h"

// What lets an attention step write its result where, and as what, the graph wants it.
namespace fusemm::passes {

/// The new element types that let attention take over a conversion of its result, for it and each instruction up to
/// that conversion.
std::map<NodeId, DType> absorbed_conversions(const ir::Graph& graph);

/// Where a result of attention has its elements, if that gives each of its dimensions one stride.
std::optional<View> attention_view(const ir::Node& attention, const Storage& storage, const Index& index);

/// If the write is of reshapes and transposes of a result of attention: the same write, of that result.
std::optional<Write> as_attention_write(const Planner& planner, const Write& write);

}  // namespace fusemm::passes
