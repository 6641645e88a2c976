#include "passes/packing/hoist.h"

#include <algorithm>
#include <map>
#include <utility>

#include "passes/packing/layouts.h"
#include "plan/algebra.h"
#include "plan/footprint.h"
#include "plan/scale_table.h"

namespace fusemm::passes {
namespace {

using ir::Op;
using plan::Expression;
using plan::Value;
using plan::ValueId;

ValueId append(Expression& expression, Value value) {
  expression.values.push_back(std::move(value));
  return static_cast<ValueId>(expression.values.size()) - 1;
}

/// For each value, whether it is the same everywhere and known before the matmul is.
std::vector<bool> scalars_of(const Expression& expression) {
  const std::vector<plan::Axes> variation = expression.variation();
  std::vector<bool> is_scalar;
  for (const Value& value : expression.values) {
    is_scalar.push_back(variation[is_scalar.size()] == 0 && value.kind != Value::Kind::Reduce &&
                        std::ranges::all_of(value.operands, [&](ValueId id) -> bool { return is_scalar[id]; }));
  }
  return is_scalar;
}

class Hoister {
 public:
  Hoister(const Expression& epilogue, std::vector<plan::Buffer>& buffers)
      : original_(epilogue), is_scalar_(scalars_of(epilogue)), buffers_(buffers), scalars_{.values = epilogue.values} {}

  /// The body of the map, which stores nothing if there is no scale, and what is left of the epilogue.
  std::pair<Expression, Expression> split() && {
    for (ValueId id = 0; id < std::ssize(original_.values); ++id) renamed_.push_back(append(rest_, rewritten(id)));
    rest_.stores = original_.stores;
    rest_.rename_stored(renamed_);
    return {scalars_.pruned(), rest_.pruned()};
  }

 private:
  Value rewritten(ValueId id) {
    Value value = original_.values[id];
    const bool divides = plan::is_op(value, Op::Divide);
    const bool scales = (divides || plan::is_op(value, Op::Multiply)) && value.dtype == DType::F32 && !is_scalar_[id];
    for (std::size_t side = 0; side < value.operands.size(); ++side) {
      ValueId& operand = value.operands[side];
      if (scales && (!divides || side == 1) && is_scalar_[operand] && !plan::constant_of(original_, operand)) {
        operand = factor(operand, divides);
        value.op = Op::Multiply;
      } else {
        operand = renamed_[operand];
      }
    }
    return value;
  }

  /// Has the map store a scalar or its reciprocal, and loads that in the epilogue.
  ValueId factor(ValueId scalar, bool is_inverted) {
    const auto [known, is_new] = factors_.try_emplace({scalar, is_inverted});
    if (!is_new) return known->second;
    if (is_inverted) {
      const ValueId one = append(scalars_, {.constant = 1.0});
      scalar = append(scalars_, {.kind = Value::Kind::Pointwise, .op = Op::Divide, .operands = {one, scalar}});
    }
    const plan::Access place{.buffer = static_cast<plan::BufferId>(buffers_.size())};
    buffers_.push_back({.bytes = sizeof(float), .name = "scale" + std::to_string(scalars_.stores.size())});
    scalars_.stores.push_back({.value = scalar, .access = place});
    return known->second = append(rest_, {.kind = Value::Kind::Load, .access = place});
  }

  const Expression& original_;
  const std::vector<bool> is_scalar_;
  std::vector<plan::Buffer>& buffers_;
  Expression scalars_, rest_;
  std::vector<ValueId> renamed_;  ///< From the original's ids to those of `rest_`.
  std::map<std::pair<ValueId, bool>, ValueId> factors_;
};

/// Adds a step that copies block scales into a table, unless they lie in one.
void tabulate(plan::Access& scale, const plan::ScaleTable& table, const Point& extent, plan::Plan& plan) {
  if (table.holds(scale, plan.buffers)) return;
  const plan::Access place{.buffer = static_cast<plan::BufferId>(plan.buffers.size()), .terms = table.terms};
  plan.buffers.push_back({.bytes = ir::bytes_of(DType::F32, table.elements), .name = plan.buffers[scale.buffer].name});
  const auto by_blocks = [&](const plan::Access& access) {
    return plan::by_blocks(plan::by_blocks(access, Row, table.block_rows).value(), Column, table.kBlock).value();
  };
  const Point counts{1, ceil_div(extent[Row], table.block_rows), ceil_div(extent[Column], table.kBlock)};
  plan.steps.push_back({.work = copying(by_blocks(scale), by_blocks(place), counts),
                        .notes = {"The next matmul's back end reads block scales as f32 in one layout, so they are "
                                  "copied first. Pass them in that form to save this step."}});
  scale = place;
}

}  // namespace

void hoist_scalars(plan::Plan& plan, const std::function<bool(const plan::Step&, const plan::Plan&)>& takes) {
  for (plan::Step& step : std::exchange(plan.steps, {})) {
    auto* matmul = std::get_if<plan::Matmul>(&step.work);
    if (matmul != nullptr && !takes(step, plan)) {
      if (const auto tables = plan::scale_tables_for(*matmul)) {
        tabulate(*matmul->a.scale, (*tables)[0], {1, matmul->m, matmul->k}, plan);
        tabulate(*matmul->b.scale, (*tables)[1], {1, matmul->n, matmul->k}, plan);
      }
      auto [scalars, rest] = Hoister(matmul->epilogue, plan.buffers).split();
      matmul->epilogue = std::move(rest);
      if (!scalars.stores.empty()) {
        plan.steps.push_back({.work = plan::Map{.body = std::move(scalars)},
                              .notes = {"The next step's back end only multiplies by f32 scales, so they are computed "
                                        "first. Pass them in that form to save this step."}});
      }
    }
    plan.steps.push_back(std::move(step));
  }
}

}  // namespace fusemm::passes
