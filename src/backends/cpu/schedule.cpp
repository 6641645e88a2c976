#include "backends/cpu/schedule.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

namespace fusemm::cpu {
namespace {

using plan::Value;
using plan::ValueId;

// A value's stage is the number of sweeps of its row that must come first, or this if it needs a grid maximum.
constexpr int kLate = std::numeric_limits<int>::max();

// A block lies within one chunk of columns, so it is reduced as soon as it is computed.
bool takes_a_sweep(const Value& value) { return value.kind == Value::Kind::Reduce && value.block == 0; }

std::vector<ValueId> values_for(const plan::Expression& expression, const Sweep& sweep) {
  std::vector<bool> needed(expression.values.size());
  for (const plan::Store& store : sweep.stores) {
    for (const ValueId id : store.operands()) needed[id] = true;
  }
  for (const ValueId id : sweep.reductions) needed[expression.values[id].operands[0]] = true;
  std::vector<ValueId> values;
  for (auto id = static_cast<ValueId>(needed.size()); id-- > 0;) {
    if (!needed[id]) continue;
    values.push_back(id);
    if (takes_a_sweep(expression.values[id])) continue;
    for (const ValueId operand : expression.values[id].operands) needed[operand] = true;
  }
  std::ranges::reverse(values);
  return values;
}

}  // namespace

Schedule::Schedule(const plan::Expression& expression, bool has_row_reductions) {
  std::map<std::pair<int, plan::Axes>, Sweep> sweeps;
  std::vector<int> stages;
  for (const Value& value : expression.values) {
    const auto id = static_cast<ValueId>(stages.size());
    int stage = 0;
    for (const ValueId operand : value.operands) stage = std::max(stage, stages[operand]);
    if (takes_a_sweep(value)) {
      sweeps[{stage, plan::kAllAxes}].reductions.push_back(id);
      const bool of_row = has_row_reductions && value.axes == plan::bit(plan::Column);
      (of_row ? row_reductions : grid_maxima).push_back(id);
      stage = of_row ? stage + 1 : kLate;
    }
    stages.push_back(stage);
  }
  for (const plan::Store& store : expression.stores) sweeps[{stages[store.value], store.axes}].stores.push_back(store);

  for (auto& [key, sweep] : sweeps) {
    sweep.axes = key.second;
    sweep.values = values_for(expression, sweep);
    (key.first == kLate ? late : early).push_back(std::move(sweep));
  }
}

}  // namespace fusemm::cpu
