#pragma once

#include <cstddef>
#include <span>
#include <variant>

#include "fusemm/tensor.h"
#include "ir/op.h"
#include "support/integers.h"

namespace fusemm::host {

using ir::Op;

/// One element: a double for the float types, an int64_t for pred and the integer types.
using Scalar = std::variant<double, int64_t>;

/// XLA's `convert` from a value of any type.
Scalar convert(Scalar value, DType to);

/// What a pointwise operation gives, rounded or wrapped to `result`. `operand` is the type of the last operand.
Scalar apply(Op op, DType result, DType operand, std::span<const Scalar> operands);

/// ir::identity_of, converted.
Scalar identity_of(Op combiner, DType dtype);

/// Element `index` of device-format memory, where 4-bit types are two to a byte.
Scalar read_element(const std::byte* memory, DType dtype, int64_t index);
void write_element(std::byte* memory, DType dtype, int64_t index, Scalar value);

/// The same of a Tensor, where they take a byte each.
Scalar element_of(const Tensor& tensor, int64_t index);
void set_element(Tensor& tensor, int64_t index, Scalar value);

inline double to_double(Scalar value) {
  return std::visit([](auto number) { return static_cast<double>(number); }, value);
}

}  // namespace fusemm::host
