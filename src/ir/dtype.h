#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "fusemm/types.h"
#include "support/integers.h"

namespace fusemm {

// The order of the enumerators means nothing. Ask ir::promote or ir::holds.
bool operator<(DType, DType) = delete;
bool operator>(DType, DType) = delete;
bool operator<=(DType, DType) = delete;
bool operator>=(DType, DType) = delete;

}  // namespace fusemm

namespace fusemm::ir {

/// All that is known of an element type. Predicates, limits, tolerances and the host's encodings derive from it.
struct TypeInfo {
  enum Kind : std::uint8_t { Boolean, Integer, Float };

  DType dtype;
  Kind kind;
  int bits, exponent, mantissa;
  bool has_sign, has_inf, has_nan;
  std::string_view hlo, mlir, numpy;
  std::string_view safetensors;  ///< Files hold a type narrower than a byte one to a byte, as a Tensor does.
  std::string_view device;       ///< In kernels/common/formats.cuh.
};

// clang-format off
inline constexpr auto kTypes = std::to_array<TypeInfo>({
    // type       kind               bits  e   m   sign   inf    nan
    {DType::Pred, TypeInfo::Boolean, 8,    0,  0,  false, false, false, "pred", "i1", "bool", "BOOL", "pred"},
    {DType::S4,   TypeInfo::Integer, 4,    0,  0,  true,  false, false, "s4", "i4", "int4", "I8", "s4"},
    {DType::U4,   TypeInfo::Integer, 4,    0,  0,  false, false, false, "u4", "ui4", "uint4", "U8", "u4"},
    {DType::S8,   TypeInfo::Integer, 8,    0,  0,  true,  false, false, "s8", "i8", "int8", "I8", "s8"},
    {DType::U8,   TypeInfo::Integer, 8,    0,  0,  false, false, false, "u8", "ui8", "uint8", "U8", "u8"},
    {DType::S16,  TypeInfo::Integer, 16,   0,  0,  true,  false, false, "s16", "i16", "int16", "I16", "s16"},
    {DType::U16,  TypeInfo::Integer, 16,   0,  0,  false, false, false, "u16", "ui16", "uint16", "U16", "u16"},
    {DType::S32,  TypeInfo::Integer, 32,   0,  0,  true,  false, false, "s32", "i32", "int32", "I32", "s32"},
    {DType::U32,  TypeInfo::Integer, 32,   0,  0,  false, false, false, "u32", "ui32", "uint32", "U32", "u32"},
    {DType::S64,  TypeInfo::Integer, 64,   0,  0,  true,  false, false, "s64", "i64", "int64", "I64", "s64"},
    {DType::E2M1, TypeInfo::Float,   4,    2,  1,  true,  false, false, "f4e2m1fn", "f4E2M1FN", "float4_e2m1fn", "U8", "e2m1"},
    {DType::E4M3, TypeInfo::Float,   8,    4,  3,  true,  false, true,  "f8e4m3fn", "f8E4M3FN", "float8_e4m3fn", "F8_E4M3", "e4m3"},
    {DType::E5M2, TypeInfo::Float,   8,    5,  2,  true,  true,  true,  "f8e5m2", "f8E5M2", "float8_e5m2", "F8_E5M2", "e5m2"},
    {DType::E8M0, TypeInfo::Float,   8,    8,  0,  false, false, true,  "f8e8m0fnu", "f8E8M0FNU", "float8_e8m0fnu", "F8_E8M0", "e8m0"},
    {DType::F16,  TypeInfo::Float,   16,   5,  10, true,  true,  true,  "f16", "f16", "float16", "F16", "f16"},
    {DType::BF16, TypeInfo::Float,   16,   8,  7,  true,  true,  true,  "bf16", "bf16", "bfloat16", "BF16", "bf16"},
    {DType::F32,  TypeInfo::Float,   32,   8,  23, true,  true,  true,  "f32", "f32", "float32", "F32", "f32"},
    {DType::F64,  TypeInfo::Float,   64,   11, 52, true,  true,  true,  "f64", "f64", "float64", "F64", "f64"},
});
// clang-format on

inline constexpr auto kTypesByEnumerator = [] {
  auto sorted = kTypes;
  for (const TypeInfo& type : kTypes) sorted.at(static_cast<std::size_t>(type.dtype)) = type;
  return sorted;
}();

constexpr const TypeInfo& info(DType t) { return kTypesByEnumerator.at(static_cast<std::size_t>(t)); }

constexpr bool is_float(DType t) { return info(t).kind == TypeInfo::Float; }
constexpr bool is_integer(DType t) { return info(t).kind == TypeInfo::Integer; }
constexpr bool is_unsigned(DType t) { return is_integer(t) && !info(t).has_sign; }
/// Stored two to a byte in device memory, and one to a byte in a Tensor.
constexpr bool is_sub_byte(DType t) { return info(t).bits < 8; }
constexpr bool is_int4(DType t) { return is_integer(t) && info(t).bits == 4; }
/// An 8-bit float that the tensor cores multiply, which a bare exponent is not.
constexpr bool is_fp8(DType t) { return is_float(t) && info(t).bits == 8 && info(t).mantissa > 0; }
constexpr bool is_half(DType t) { return is_float(t) && info(t).bits == 16; }
constexpr bool is_half_or_single(DType t) { return is_half(t) || t == DType::F32; }
/// A float of 16 bits or more. Arithmetic in it may be regrouped, and a rounding to it skipped.
constexpr bool is_wide_float(DType t) { return is_float(t) && info(t).bits >= 16; }
/// A float of 8 bits or fewer. A rounding to it is never skipped.
constexpr bool is_narrow_float(DType t) { return is_float(t) && !is_wide_float(t); }

/// The bits of a float's largest finite value. Infinity and NaN come after it.
constexpr std::uint64_t largest_code(const TypeInfo& type) {
  const std::uint64_t special = type.has_inf ? 1ULL << type.mantissa : type.has_nan;
  return (1ULL << (type.exponent + type.mantissa)) - 1 - special;
}

/// The ends of a type's finite values.
double largest(DType dtype);
double lowest(DType dtype);

/// The numbers from `least` to `most`.
struct Range {
  double least = 0, most = 0;

  bool contains(const Range& other) const { return least <= other.least && other.most <= most; }
  Range operator-(const Range& other) const { return {least - other.most, most - other.least}; }
};

/// The whole numbers that a type holds without a gap.
Range range_of(DType dtype);

/// Whether every value of `from` is a value of `to`.
bool holds(DType to, DType from);

/// The type of higher precision: a float before an integer, then by width, by exponent bits, and unsigned before
/// signed. It need not hold the other.
DType promote(DType first, DType second);
inline DType promote(DType first, DType second, DType third) { return promote(promote(first, second), third); }

/// The type with this name in one of the table's columns. A whole byte goes before a narrower type that is stored as
/// it.
std::optional<DType> dtype_named(std::string_view name, std::string_view TypeInfo::* column = &TypeInfo::hlo);

/// The bytes that `elements` take in device memory. One element takes as many in a Tensor.
constexpr int64_t bytes_of(DType dtype, int64_t elements) { return ceil_div(elements * info(dtype).bits, 8); }

}  // namespace fusemm::ir
