#include "tests/support/plans.h"

#include <algorithm>

#include "backends/cpu/backend.h"
#include "host/memory.h"
#include "plan/verify.h"

namespace fusemm::test {

using plan::ValueId;
using Kind = plan::Value::Kind;
using Role = plan::Buffer::Role;

plan::Access HandPlan::add_buffer(plan::Buffer buffer, const Tensor& tensor, std::vector<plan::Term> terms) {
  buffer.index = static_cast<int>(std::ranges::count(buffers_, buffer.role, &plan::Buffer::role));
  buffer.bytes = host::memory_bytes(tensor.type(), {});
  buffers_.push_back(std::move(buffer));
  tensors_.push_back(tensor);
  return {.buffer = static_cast<int>(buffers_.size()) - 1, .dtype = tensor.type().dtype, .terms = std::move(terms)};
}

plan::Access HandPlan::input(const std::string& name, const Tensor& tensor, std::vector<plan::Term> terms) {
  return add_buffer({.role = Role::Parameter, .name = name}, tensor, std::move(terms));
}

plan::Access HandPlan::output(const TensorType& type, std::vector<plan::Term> terms) {
  return add_buffer({.role = Role::Result}, Tensor::random(type, 99), std::move(terms));
}

ValueId HandPlan::add(plan::Value value) {
  expression.values.push_back(std::move(value));
  return static_cast<ValueId>(expression.values.size()) - 1;
}

ValueId HandPlan::constant(double number, DType dtype) {
  return add({.kind = Kind::Constant, .dtype = dtype, .constant = host::convert(number, dtype)});
}

ValueId HandPlan::accumulator(DType dtype) { return add({.kind = Kind::Accumulator, .dtype = dtype}); }

ValueId HandPlan::coordinate(plan::Axis axis) {
  return add({.kind = Kind::Coordinate, .dtype = DType::S64, .axes = plan::bit(axis)});
}

ValueId HandPlan::load(const plan::Access& access, std::vector<ValueId> shift) {
  return add({.kind = Kind::Load, .dtype = access.dtype, .operands = std::move(shift), .access = access});
}

ValueId HandPlan::apply(ir::Op op, std::vector<ValueId> operands, std::optional<DType> dtype) {
  const DType result = dtype.value_or(expression.values[operands.back()].dtype);
  return add({.kind = Kind::Pointwise, .dtype = result, .op = op, .operands = std::move(operands)});
}

ValueId HandPlan::reduce(ir::Op op, ValueId operand, plan::Axes axes) {
  return add(
      {.kind = Kind::Reduce, .dtype = expression.values[operand].dtype, .op = op, .operands = {operand}, .axes = axes});
}

void HandPlan::store(ValueId value, const plan::Access& access, plan::Axes axes) {
  expression.stores.push_back({value, access, axes});
}

plan::Plan HandPlan::plan_of(plan::Map work) const {
  work.body = expression;
  return {.buffers = buffers_, .steps = {{.work = std::move(work)}}};
}

plan::Plan HandPlan::plan_of(plan::Matmul work) const {
  work.epilogue = expression;
  return {.buffers = buffers_, .steps = {{.work = std::move(work)}}};
}

std::vector<Tensor> HandPlan::run(const plan::Plan& plan) const {
  plan::verify(plan);
  std::vector<std::vector<std::byte>> memory;
  std::vector<void*> pointers;
  for (const Tensor& tensor : tensors_) pointers.push_back(memory.emplace_back(host::to_memory(tensor)).data());
  cpu::offer({plan.steps[0], plan.buffers, plan::Target{}}).candidates.at(0).load()({.buffers = pointers});
  std::vector<Tensor> outputs;
  for (std::size_t id = 0; id < buffers_.size(); ++id) {
    if (buffers_[id].role == Role::Result) outputs.push_back(host::from_memory(tensors_[id].type(), {}, memory[id]));
  }
  return outputs;
}

}  // namespace fusemm::test
