#include "ir/dtype.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <tuple>

#include "support/text.h"

namespace fusemm {

std::string_view name_of(DType dtype) { return ir::info(dtype).hlo; }

int bits_of(DType dtype) { return ir::info(dtype).bits; }

int64_t TensorType::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string to_string(const TensorType& type) { return format("{}[{}]", name_of(type.dtype), join(type.shape, ",")); }

namespace ir {
namespace {

int bias_of(const TypeInfo& type) { return (1 << (type.exponent - 1)) - 1; }

// A float with no mantissa has no subnormals, and so no zero.
double smallest_positive(const TypeInfo& type) {
  return std::ldexp(1, -bias_of(type) + (type.mantissa == 0 ? 0 : 1 - type.mantissa));
}

}  // namespace

double largest(DType dtype) {
  const TypeInfo& type = info(dtype);
  if (!is_float(dtype)) return range_of(dtype).most;
  const std::uint64_t one = 1ULL << type.mantissa, code = largest_code(type);
  return std::ldexp(static_cast<double>(one + code % one),
                    static_cast<int>(code / one) - bias_of(type) - type.mantissa);
}

double lowest(DType dtype) {
  if (!is_float(dtype)) return range_of(dtype).least;
  return info(dtype).has_sign ? -largest(dtype) : smallest_positive(info(dtype));
}

Range range_of(DType dtype) {
  const TypeInfo& type = info(dtype);
  if (type.kind == TypeInfo::Boolean) return {0, 1};
  if (type.kind == TypeInfo::Float) {
    const double most = std::ldexp(2, type.mantissa);
    return {type.has_sign ? -most : 1, most};
  }
  const double count = std::ldexp(1, type.bits);
  return type.has_sign ? Range{-count / 2, count / 2 - 1} : Range{0, count - 1};
}

bool holds(DType to, DType from) {
  if (!is_float(from)) return range_of(to).contains(range_of(from));
  const TypeInfo &wide = info(to), &narrow = info(from);
  return is_float(to) && wide.mantissa >= narrow.mantissa && wide.has_sign >= narrow.has_sign &&
         wide.has_inf >= narrow.has_inf && wide.has_nan >= narrow.has_nan && largest(to) >= largest(from) &&
         smallest_positive(wide) <= smallest_positive(narrow);
}

DType promote(DType first, DType second) {
  const auto rank = [](const TypeInfo& type) {
    return std::tuple(type.kind, type.bits, type.exponent, !type.has_sign);
  };
  return rank(info(first)) < rank(info(second)) ? second : first;
}

std::optional<DType> dtype_named(std::string_view name, std::string_view TypeInfo::* column) {
  std::optional<DType> found;
  for (const TypeInfo& type : kTypes) {
    if (type.*column == name && (!found || is_sub_byte(*found))) found = type.dtype;
  }
  return found;
}

}  // namespace ir
}  // namespace fusemm
