#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"

namespace fusemm::compiler {

/// A step's expression for people, an assignment to a line: "out0[m,n] = bf16(max(acc * arg2 + arg3[n], 0))".
/// Conversions between the wider floats are left out.
std::vector<std::string> formulas_of(const plan::Expression& expression, const plan::Plan& plan);

/// "f8e4m3fn arg0 times s4 arg1 (scale per 1x128), summed in f32".
std::string operands_of(const plan::Matmul& matmul, const plan::Plan& plan);

}  // namespace fusemm::compiler
