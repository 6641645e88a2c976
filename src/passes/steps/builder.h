#pragma once

#include <map>
#include <vector>

#include "passes/analysis/index.h"
#include "plan/expression.h"

namespace fusemm::passes {

using plan::ValueId;

/// Builds an expression, sharing equal values and folding constants.
class Builder {
 public:
  const plan::Value& operator[](ValueId id) const { return expression_.values[id]; }

  ValueId add(plan::Value value);
  ValueId constant(DType dtype, host::Scalar value);
  ValueId cast(ValueId value, DType dtype);
  /// The result has the last operand's type, unless it is a predicate.
  ValueId apply(ir::Op op, std::vector<ValueId> operands);
  ValueId apply(ir::Op op, DType result, std::vector<ValueId> operands);
  ValueId load(plan::BufferId buffer, DType dtype, const Index& offset);
  void store(ValueId value, plan::Access access, plan::Axes axes = plan::kAllAxes, int64_t block = 0);
  void store(plan::Store store);
  /// Stores at an offset that may depend on computed values, wherever `mask` holds.
  void scatter(ValueId value, plan::BufferId buffer, DType dtype, const Index& offset, ValueId mask);

  /// An index as an S64 value, and back.
  ValueId compute(const Index& index);
  static Index variable(ValueId value, int64_t extent);
  /// The nearest index in [0, count).
  Index clamp(const Index& index, int64_t count);
  Namer namer();

  /// The values that reach a store.
  plan::Expression finish() const { return expression_.pruned(); }

 private:
  /// The part of an offset that no access can express, if there is one.
  std::optional<ValueId> shift_of(const Index& offset);
  ValueId whole(int64_t number) { return constant(DType::S64, number); }

  plan::Expression expression_;
  std::map<std::vector<int64_t>, ValueId> known_;
};

}  // namespace fusemm::passes
