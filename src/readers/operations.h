#pragma once

#include <vector>

#include "readers/module.h"

// What the instructions that take tensors and give one tensor become in the graph.

namespace fusemm::readers {

/// Whether lower_operation takes it.
bool is_tensor_operation(std::string_view opcode);
Value lower_operation(Graph& graph, const Instruction& instruction, const std::vector<Value>& operands);

/// HLO's `bitcast`, which reads the memory of `x`, laid out in the given order, as another type and layout.
Value lower_bitcast(const Instruction& instruction, const Value& x, const ir::Dims& major_to_minor);

/// `reduce` or `reduce-window`.
Value lower_reduction(const Instruction& instruction, const Value& x, const Value& initial, ir::Op combiner);

/// The instruction's result type, which must be written and be a tensor.
const TensorType& declared_tensor(const Instruction& instruction);
void expect_operands(const Instruction& instruction, std::size_t count);

}  // namespace fusemm::readers
