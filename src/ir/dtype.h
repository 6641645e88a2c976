#pragma once

#include <optional>
#include <string_view>

#include "fusemm/types.h"
#include "support/integers.h"

namespace fusemm::ir {

constexpr bool is_float(DType t) { return t >= DType::E4M3; }
constexpr bool is_integer(DType t) { return t != DType::Pred && !is_float(t); }
constexpr bool is_unsigned(DType t) { return t == DType::U4 || t == DType::U8; }
constexpr bool is_int4(DType t) { return t == DType::S4 || t == DType::U4; }
constexpr bool is_fp8(DType t) { return t == DType::E4M3 || t == DType::E5M2; }
constexpr bool is_half(DType t) { return t == DType::F16 || t == DType::BF16; }
constexpr bool is_half_or_single(DType t) { return is_half(t) || t == DType::F32; }
/// A float of 16 bits or more. Arithmetic in it may be regrouped, and a rounding to it skipped.
constexpr bool is_wide_float(DType t) { return is_float(t) && !is_fp8(t); }

/// The type whose device format is how a host Tensor stores `t`.
constexpr DType host_type(DType t) { return t == DType::S4 ? DType::S8 : t == DType::U4 ? DType::U8 : t; }

/// The inverse of name_of.
std::optional<DType> dtype_named(std::string_view name);

/// The bytes that `elements` take in device memory.
inline int64_t bytes_of(DType dtype, int64_t elements) { return ceil_div(elements * bits_of(dtype), 8); }

}  // namespace fusemm::ir
