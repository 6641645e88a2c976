#include <algorithm>

#include "passes/steps/builder.h"
#include "passes/steps/steps.h"

namespace fusemm::passes {
namespace {

using ir::Op;
using plan::Value;
using Kind = Value::Kind;

struct Factor {
  ValueId value = 0;
  bool divides = false;
  plan::Axes axes = 0;
};

// The multiplications and divisions by vectors that lead from `first` to `last`, with no other use on the way.
struct Chain {
  ValueId first = 0, last = 0;
  std::vector<Factor> factors;
};

Chain find_chain(const plan::Expression& epilogue, int accumulator) {
  const std::vector<Value>& values = epilogue.values;
  const std::vector<plan::Axes> variation = epilogue.variation();
  std::vector<int> uses(values.size());
  std::vector<ValueId> user(values.size(), -1);
  for (const plan::Store& store : epilogue.stores) ++uses[store.value];
  Chain chain{-1, -1};
  for (ValueId id = 0; id < std::ssize(values); ++id) {
    if (values[id].kind == Kind::Accumulator && values[id].accumulator == accumulator) chain.first = chain.last = id;
    for (const ValueId operand : values[id].operands) {
      ++uses[operand];
      user[operand] = id;
    }
  }
  if (chain.first < 0) return chain;
  for (; uses[chain.last] == 1 && user[chain.last] >= 0; chain.last = user[chain.last]) {
    const Value& next = values[user[chain.last]];
    if (next.kind != Kind::Pointwise || !holds(next.dtype, DType::F32)) break;
    if (next.op == Op::Convert && chain.factors.empty()) {
      chain.first = user[chain.last];
      continue;
    }
    const bool divides = next.op == Op::Divide && next.operands[0] == chain.last;
    if (!divides && next.op != Op::Multiply) break;
    const ValueId factor = next.operands[next.operands[0] == chain.last ? 1 : 0];
    if ((variation[factor] & bit(Row)) != 0 && (variation[factor] & bit(Column)) != 0) break;
    chain.factors.push_back({factor, divides, variation[factor]});
  }
  return chain;
}

ValueId scale_once(Builder& builder, ValueId value, std::vector<Factor> factors) {
  if (factors.empty()) return value;
  // Scalars come first, so that their product is a scalar.
  std::ranges::stable_sort(factors, {}, &Factor::axes);
  const bool only_divides = std::ranges::all_of(factors, &Factor::divides);
  const auto first = only_divides ? factors.begin() : std::ranges::find(factors, false, &Factor::divides);
  ValueId scale = first->value;
  factors.erase(first);
  for (const Factor& factor : factors) {
    scale = builder.apply(factor.divides == only_divides ? Op::Multiply : Op::Divide, {scale, factor.value});
  }
  return builder.apply(only_divides ? Op::Divide : Op::Multiply, {value, scale});
}

plan::Expression combine_scales_of(const plan::Expression& epilogue, int accumulator) {
  const Chain chain = find_chain(epilogue, accumulator);
  if (chain.factors.size() < 2) return epilogue;
  Builder builder;
  std::vector<ValueId> renamed;
  for (Value value : epilogue.values) {
    if (std::ssize(renamed) != chain.last) {
      for (ValueId& operand : value.operands) operand = renamed[operand];
      renamed.push_back(builder.add(std::move(value)));
      continue;
    }
    std::vector<Factor> of_rows;
    std::vector<Factor> of_columns;
    for (Factor factor : chain.factors) {
      factor.value = renamed[factor.value];
      ((factor.axes & bit(Column)) != 0 ? of_columns : of_rows).push_back(factor);
    }
    renamed.push_back(scale_once(builder, scale_once(builder, renamed[chain.first], of_rows), of_columns));
  }
  for (const plan::Store& store : epilogue.stores) {
    builder.store(renamed[store.value], store.access, store.axes, store.block);
  }
  return builder.finish();
}

}  // namespace

plan::Expression combine_scales(const plan::Expression& epilogue) {
  return combine_scales_of(combine_scales_of(epilogue, 0), 1);
}

}  // namespace fusemm::passes
