#include "passes/steps/builder.h"

#include <algorithm>
#include <bit>

#include "passes/analysis/numbers.h"
#include "plan/algebra.h"

namespace fusemm::passes {
namespace {

using ir::Op;
using plan::Value;
using Kind = Value::Kind;

constexpr int kFirstVariable = plan::kAxes.size();

// Constants go by their bits, so that NaN equals itself and -0 differs from 0.
std::vector<int64_t> key_of(const Value& value) {
  std::vector<int64_t> key{static_cast<int64_t>(value.kind),
                           static_cast<int64_t>(value.dtype),
                           static_cast<int64_t>(value.op),
                           std::visit([](auto number) { return std::bit_cast<int64_t>(number); }, value.constant),
                           value.axes,
                           value.accumulator,
                           value.block,
                           value.move.mask,
                           value.move.bits,
                           value.access.buffer,
                           value.access.base,
                           std::ssize(value.operands)};
  for (const ValueId operand : value.operands) key.push_back(operand);
  for (const plan::Term& term : value.access.terms) {
    for (const int64_t field : {int64_t{term.axis}, term.stride, term.divisor, term.modulus}) key.push_back(field);
  }
  return key;
}

}  // namespace

ValueId Builder::add(Value value) {
  const auto [place, is_new] = known_.try_emplace(key_of(value), expression_.values.size());
  if (is_new) expression_.values.push_back(std::move(value));
  return place->second;
}

ValueId Builder::constant(DType dtype, host::Scalar value) {
  return add({.kind = Kind::Constant, .dtype = dtype, .constant = host::convert(value, dtype)});
}

ValueId Builder::cast(ValueId value, DType dtype) {
  const Value& source = (*this)[value];
  if (source.dtype == dtype) return value;
  if (plan::is_op(source, Op::Convert) && can_skip_conversion((*this)[source.operands[0]].dtype, source.dtype, dtype)) {
    value = source.operands[0];
  }
  return (*this)[value].dtype == dtype ? value : apply(Op::Convert, dtype, {value});
}

ValueId Builder::apply(Op op, std::vector<ValueId> operands) {
  const DType result = ir::is_comparison(op) || op == Op::IsFinite ? DType::Pred : (*this)[operands.back()].dtype;
  return apply(op, result, std::move(operands));
}

ValueId Builder::apply(Op op, DType result, std::vector<ValueId> operands) {
  std::vector<host::Scalar> constants;
  for (const ValueId operand : operands) {
    if ((*this)[operand].kind == Kind::Constant) constants.push_back((*this)[operand].constant);
  }
  if (constants.size() == operands.size()) {
    return constant(result, host::apply(op, result, (*this)[operands.back()].dtype, constants));
  }
  if (op == Op::Select && (*this)[operands[0]].kind == Kind::Constant) {
    return operands[host::to_double(constants[0]) != 0 ? 1 : 2];
  }
  return add({.kind = Kind::Pointwise, .dtype = result, .op = op, .operands = std::move(operands)});
}

std::optional<ValueId> Builder::shift_of(const Index& offset) {
  std::vector<Digit> computed = offset.digits();
  std::erase_if(computed, [](const Digit& digit) { return digit.variable < kFirstVariable; });
  return computed.empty() ? std::nullopt : std::optional(compute(Index(0, std::move(computed))));
}

ValueId Builder::load(plan::BufferId buffer, DType dtype, const Index& offset) {
  Value value{.kind = Kind::Load, .dtype = dtype, .access = to_access(buffer, dtype, offset)};
  if (const std::optional<ValueId> shift = shift_of(offset)) value.operands = {*shift};
  return add(std::move(value));
}

void Builder::store(ValueId value, plan::Access access, plan::Axes axes, int64_t block) {
  store({.value = value, .access = std::move(access), .axes = axes, .block = block});
}

void Builder::store(plan::Store store) {
  const Value& stored = (*this)[store.value];
  if (plan::is_op(stored, Op::Convert) && stored.dtype == store.access.dtype) store.value = stored.operands[0];
  expression_.stores.push_back(std::move(store));
}

void Builder::scatter(ValueId value, plan::BufferId buffer, DType dtype, const Index& offset, ValueId mask) {
  const std::optional<ValueId> shift = shift_of(offset);
  store({.value = value, .access = to_access(buffer, dtype, offset), .shift = shift ? *shift : whole(0), .mask = mask});
}

ValueId Builder::compute(const Index& index) {
  std::optional<ValueId> sum;
  const auto accumulate = [&](ValueId term) { sum = sum ? apply(Op::Add, {*sum, term}) : term; };
  for (const Digit& digit : index.digits()) {
    ValueId term = digit.variable - kFirstVariable;
    if (term < 0) {
      term = add({.kind = Kind::Coordinate, .dtype = DType::S64, .axes = bit(static_cast<Axis>(digit.variable))});
    }
    if (digit.divisor != 1) term = apply(Op::Divide, {term, whole(digit.divisor)});
    if (digit.modulus != 0) term = apply(Op::Remainder, {term, whole(digit.modulus)});
    if (digit.stride != 1) term = apply(Op::Multiply, {term, whole(digit.stride)});
    accumulate(term);
  }
  if (index.base() != 0 || !sum) accumulate(whole(index.base()));
  return *sum;
}

Index Builder::variable(ValueId value, int64_t extent) { return Index::variable(value + kFirstVariable, extent); }

Index Builder::clamp(const Index& index, int64_t count) {
  if (index.least() >= 0 && index.most() < count) return index;
  if (index.is_constant()) return std::clamp<int64_t>(index.base(), 0, count - 1);
  return variable(apply(Op::Clamp, {whole(0), compute(index), whole(count - 1)}), count);
}

Namer Builder::namer() {
  return [this](const Index& index) { return variable(compute(index), index.most() + 1); };
}

}  // namespace fusemm::passes
