#include "plan/expression.h"

namespace fusemm::plan {

std::vector<Axes> Expression::variation() const {
  std::vector<Axes> varies;
  varies.reserve(values.size());
  for (const Value& value : values) {
    Axes axes = 0;
    for (const ValueId operand : value.operands) axes |= varies[operand];
    switch (value.kind) {
      case Value::Kind::Accumulator: axes = kAllAxes; break;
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

void Expression::rename_stored(const std::vector<ValueId>& renamed) {
  for (Store& store : stores) {
    store.value = renamed[store.value];
    if (store.shift) store.shift = renamed[*store.shift];
  }
}

}  // namespace fusemm::plan
