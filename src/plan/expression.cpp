#include "plan/expression.h"

namespace fusemm::plan {

std::vector<ValueId> Store::operands() const {
  std::vector<ValueId> ids{value};
  for (const std::optional<ValueId>& id : {shift, mask}) {
    if (id) ids.push_back(*id);
  }
  return ids;
}

std::vector<Axes> Expression::variation() const {
  std::vector<Axes> varies;
  varies.reserve(values.size());
  for (const Value& value : values) {
    Axes axes = 0;
    for (const ValueId operand : value.operands) axes |= varies[operand];
    switch (value.kind) {
      case Value::Kind::Accumulator: axes = value.axes != 0 ? value.axes : kAllAxes; break;
      case Value::Kind::Coordinate: axes = value.axes; break;
      case Value::Kind::Load: axes |= value.access.axes(); break;
      case Value::Kind::Reduce: axes = value.block != 0 ? kAllAxes : kAllAxes & ~value.axes; break;
      case Value::Kind::Constant:
      case Value::Kind::Pointwise: break;
    }
    varies.push_back(axes);
  }
  return varies;
}

Expression Expression::pruned() const {
  std::vector<bool> live(values.size());
  for (const Store& store : stores) {
    for (const ValueId id : store.operands()) live[id] = true;
  }
  for (std::size_t id = values.size(); id-- > 0;) {
    for (const ValueId operand : values[id].operands) live[operand] = live[operand] || live[id];
  }
  Expression kept{.stores = stores};
  std::vector<ValueId> renamed(values.size());
  for (std::size_t id = 0; id < values.size(); ++id) {
    if (!live[id]) continue;
    renamed[id] = static_cast<ValueId>(kept.values.size());
    for (ValueId& operand : kept.values.emplace_back(values[id]).operands) operand = renamed[operand];
  }
  kept.rename_stored(renamed);
  return kept;
}

void Expression::rename_stored(const std::vector<ValueId>& renamed) {
  for (Store& store : stores) {
    store.value = renamed[store.value];
    if (store.shift) store.shift = renamed[*store.shift];
    if (store.mask) store.mask = renamed[*store.mask];
  }
}

}  // namespace fusemm::plan
