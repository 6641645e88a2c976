#include "ir/dtype.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "host/scalar.h"

namespace fusemm::ir {
namespace {

using enum DType;

/// The value of every bit pattern of a type of 16 bits or fewer.
std::vector<host::Scalar> values_of(const TypeInfo& type) {
  std::vector<host::Scalar> values;
  for (std::uint32_t code = 0; code < 1U << type.bits; ++code)
    values.push_back(host::read_element(reinterpret_cast<const std::byte*>(&code), type.dtype, 0));
  return values;
}

bool is_same(double first, double second) { return first == second || (std::isnan(first) && std::isnan(second)); }

TEST(TypeTable, HasOneRowForEachEnumeratorAndName) {
  std::set<int> enumerators;
  for (const TypeInfo& type : kTypes) {
    enumerators.insert(static_cast<int>(type.dtype));
    EXPECT_EQ(info(type.dtype).hlo, type.hlo);
    EXPECT_EQ(dtype_named(type.hlo), type.dtype);
    EXPECT_EQ(dtype_named(type.mlir, &TypeInfo::mlir), type.dtype);
    EXPECT_FALSE(is_sub_byte(dtype_named(type.safetensors, &TypeInfo::safetensors).value())) << type.hlo;
  }
  EXPECT_EQ(enumerators.size(), kTypes.size());
}

TEST(TypeTable, LimitsAndSpecialValuesAreThoseOfTheBitPatterns) {
  for (const TypeInfo& type : kTypes) {
    if (type.bits > 16) continue;
    std::set<double> finite;
    bool has_inf = false, has_nan = false;
    for (const host::Scalar& each : values_of(type)) {
      const double value = host::to_double(each);
      has_inf |= std::isinf(value);
      has_nan |= std::isnan(value);
      if (std::isfinite(value)) finite.insert(value);
    }
    EXPECT_EQ(std::pair(has_inf, has_nan), std::pair(type.has_inf, type.has_nan)) << type.hlo;
    EXPECT_EQ(*finite.begin(), lowest(type.dtype)) << type.hlo;
    EXPECT_EQ(*finite.rbegin(), largest(type.dtype)) << type.hlo;
    const auto [least, most] = range_of(type.dtype);
    for (auto whole = std::llround(least); whole <= std::llround(most); ++whole)
      ASSERT_TRUE(finite.contains(whole)) << type.hlo << " " << whole;
    EXPECT_FALSE(finite.contains(least - 1) || finite.contains(most + 1)) << type.hlo;
  }
  EXPECT_EQ(largest(F32), std::numeric_limits<float>::max());
  EXPECT_EQ(lowest(F64), std::numeric_limits<double>::lowest());
}

TEST(TypeTable, ATypeHoldsAnotherIfEveryBitPatternConvertsUnchanged) {
  for (const TypeInfo& from : kTypes) {
    if (from.bits > 16) continue;
    const std::vector<host::Scalar> values = values_of(from);
    for (const TypeInfo& to : kTypes) {
      const bool keeps_all = std::ranges::all_of(values, [&](const host::Scalar& value) {
        return is_same(host::to_double(host::convert(value, to.dtype)), host::to_double(value));
      });
      EXPECT_EQ(holds(to.dtype, from.dtype), keeps_all) << from.hlo << " in " << to.hlo;
    }
  }
  EXPECT_TRUE(holds(F64, S32) && holds(F64, F32) && holds(S64, S32));
  EXPECT_FALSE(holds(F32, S32) || holds(F64, S64) || holds(F32, F64));
}

TEST(TypeTable, PromotionIsSymmetricAndNeverPassesOverATypeThatHoldsBoth) {
  for (const TypeInfo& first : kTypes) {
    for (const TypeInfo& second : kTypes) {
      const DType promoted = promote(first.dtype, second.dtype);
      EXPECT_EQ(promoted, promote(second.dtype, first.dtype));
      if (first.kind == second.kind && holds(first.dtype, second.dtype)) {
        EXPECT_EQ(promoted, first.dtype) << first.hlo << " and " << second.hlo;
      }
    }
  }
  EXPECT_EQ(promote(S64, E4M3), E4M3);
  EXPECT_EQ(promote(E4M3, E5M2), E5M2);
  EXPECT_EQ(promote(F16, BF16), BF16);
  EXPECT_EQ(promote(S8, U8), U8);
}

}  // namespace
}  // namespace fusemm::ir
