#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "host/scalar.h"

namespace fusemm::native {

/// How closely a value must be computed, which depends on what becomes of it.
enum class Accuracy : std::uint8_t {
  Coarse,   ///< It only reaches floats of 16 bits or fewer.
  Full,     ///< A few units in its last place do not matter.
  Exact,    ///< It meets a comparison or a rounding to an integer, where one unit might.
  Unfused,  ///< A product or a sum that is rounded by itself.
};

/// The type's name in kernels/common/formats.cuh.
std::string_view format_name(DType dtype);

/// The type that holds its values in registers, and that type's name in C++.
DType register_dtype(DType dtype);
std::string_view register_type(DType dtype);

std::string literal(host::Scalar value, DType dtype);

/// CUDA text for `value` of type `from` as a register of type `to`, which `to`'s encoding then rounds or wraps.
std::string coerce(const std::string& value, DType from, DType to);

/// CUDA text for a pointwise operation on named values. `operand` is their type, a select's condition aside.
std::string pointwise(ir::Op op, DType result, DType operand, std::span<const std::string> operands, Accuracy accuracy);

}  // namespace fusemm::native
