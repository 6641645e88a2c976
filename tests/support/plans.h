#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"

namespace fusemm::test {

/// A plan of one step, written by hand, with host memory for its buffers.
class HandPlan {
 public:
  /// Each adds a dense buffer and returns an access to it.
  plan::Access input(const std::string& name, const Tensor& tensor, std::vector<plan::Term> terms);
  plan::Access output(const TensorType& type, std::vector<plan::Term> terms);

  plan::ValueId add(plan::Value value);
  plan::ValueId constant(double number, DType dtype = DType::F32);
  plan::ValueId accumulator(DType dtype = DType::F32);
  plan::ValueId coordinate(plan::Axis axis);
  plan::ValueId load(const plan::Access& access, std::vector<plan::ValueId> shift = {});
  /// In the type of the last operand, unless one is given.
  plan::ValueId apply(ir::Op op, std::vector<plan::ValueId> operands, std::optional<DType> dtype = {});
  plan::ValueId reduce(ir::Op op, plan::ValueId operand, plan::Axes axes);
  void store(plan::ValueId value, const plan::Access& access, plan::Axes axes = plan::kAllAxes);

  /// The plan whose step is `work`, with the values and stores added so far as its expression.
  plan::Plan plan_of(plan::Map work) const;
  plan::Plan plan_of(plan::Matmul work) const;

  /// Verifies the plan, runs it with the CPU back end on outputs full of garbage, and returns them.
  std::vector<Tensor> run(const plan::Plan& plan) const;

  plan::Expression expression;

 private:
  plan::Access add_buffer(plan::Buffer buffer, const Tensor& tensor, std::vector<plan::Term> terms);

  std::vector<plan::Buffer> buffers_;
  std::vector<Tensor> tensors_;
};

}  // namespace fusemm::test
