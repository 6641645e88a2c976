#include "passes/packing/unpack.h"

// Runs the prepare steps backwards: where one stores what it loads, its inverse loads that and stores it where it was.

#include <algorithm>
#include <ranges>
#include <set>

#include "passes/analysis/numbers.h"
#include "passes/steps/builder.h"
#include "plan/algebra.h"
#include "plan/footprint.h"

namespace fusemm::passes {
namespace {

using plan::BufferId;
using plan::Value;
using Role = plan::Buffer::Role;

// Empty unless the store keeps every bit of one load.
std::optional<plan::Map> inverse_of(const plan::Map& map, const plan::Store& store) {
  const Value& load = map.body.values[plan::without_widening(map.body, store.value)];
  if (load.kind != Value::Kind::Load || store.axes != plan::kAllAxes || map.columns == 0 ||
      !holds(load.dtype, load.access.dtype) || !holds(store.access.dtype, load.access.dtype)) {
    return std::nullopt;
  }
  Builder builder;
  std::vector<ValueId> renamed;
  for (Value value : map.body.values) {
    for (ValueId& operand : value.operands) operand = renamed[operand];
    renamed.push_back(builder.add(std::move(value)));
  }
  const ValueId kept = builder.add({.kind = Value::Kind::Load, .dtype = store.access.dtype, .access = store.access});
  if (!load.operands.empty()) {
    builder.store({.value = kept, .access = load.access, .shift = renamed[load.operands[0]]});
  } else if (plan::collides(load.access, map.extent())) {
    builder.store({.value = kept, .access = load.access, .shift = builder.compute(0)});
  } else {
    builder.store(kept, load.access);
  }
  return plan::Map{map.rows, map.columns, builder.finish()};
}

BufferId destination_of(const plan::Map& inverse) { return inverse.body.stores[0].access.buffer; }

std::set<BufferId> sources_of(const plan::Map& map) {
  std::set<BufferId> sources;
  for (const Value& value : map.body.values) {
    if (value.kind == Value::Kind::Load) sources.insert(value.access.buffer);
  }
  return sources;
}

// All that can be undone, starting from the buffers that outlast packing.
std::vector<plan::Map> inverses_of(const plan::Plan& plan) {
  std::set<BufferId> restored;
  const auto is_at_hand = [&](BufferId id) { return plan.buffers[id].is_immutable() || restored.contains(id); };
  std::vector<plan::Map> inverses;
  for (const plan::Step& step : std::views::reverse(plan.prepare)) {
    const auto& map = std::get<plan::Map>(step.work);
    for (const plan::Store& store : map.body.stores) {
      std::optional<plan::Map> inverse = inverse_of(map, store);
      if (!inverse || plan.buffers[destination_of(*inverse)].is_immutable()) continue;
      const std::set<BufferId> sources = sources_of(*inverse);
      if (sources.contains(destination_of(*inverse)) || !std::ranges::all_of(sources, is_at_hand)) continue;
      restored.insert(destination_of(*inverse));
      inverses.push_back(*std::move(inverse));
    }
  }
  return inverses;
}

}  // namespace

std::optional<plan::Plan> unpacking(const plan::Plan& plan, int parameter) {
  plan::Plan inverse{.buffers = plan.buffers};
  for (plan::Buffer& buffer : inverse.buffers) {
    if (!buffer.is_immutable()) buffer.role = Role::Temporary;
  }
  inverse.buffers[parameter].role = Role::Result;
  inverse.buffers[parameter].index = 0;

  std::set<BufferId> needed{parameter};
  std::vector<plan::Map> maps = inverses_of(plan);
  for (plan::Map& map : std::views::reverse(maps)) {
    if (!needed.contains(destination_of(map))) continue;
    needed.merge(sources_of(map));
    inverse.steps.push_back({.work = std::move(map)});
  }
  std::ranges::reverse(inverse.steps);
  return inverse.steps.empty() ? std::nullopt : std::optional(std::move(inverse));
}

}  // namespace fusemm::passes
