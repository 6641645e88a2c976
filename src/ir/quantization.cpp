// Of fusemm/ops.h: scales by blocks.

#include <algorithm>

#include "fusemm/ops.h"
#include "ir/grouping.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm {
namespace {

std::optional<std::pair<double, double>> finite_range(DType dtype) {
  switch (dtype) {
    case DType::S4: return {{-8, 7}};
    case DType::U4: return {{0, 15}};
    case DType::S8: return {{-128, 127}};
    case DType::U8: return {{0, 255}};
    case DType::E4M3: return {{-448, 448}};
    case DType::E5M2: return {{-57344, 57344}};
    default: return std::nullopt;
  }
}

Value dequantize_around(const Value& codes, const Value& scale, const ValueOrNumber* zero,
                        const DequantizeOptions& options) {
  const ir::Grouping grouping{"dequantize", codes.type(), options.block};
  grouping.check_scale(scale);
  const DType result = options.result_type.value_or(ir::is_fp8(scale.dtype()) ? DType::BF16 : scale.dtype());
  if (!ir::is_float(result)) grouping.refuse(format("the result must be a float, not {}", name_of(result)));
  // Codes of 8 bits or fewer are exact in a 16-bit float, so one multiplication there rounds only once.
  const bool stays_half =
      ir::is_half(result) && bits_of(codes.dtype()) <= 8 && (scale.dtype() == result || ir::is_fp8(scale.dtype()));
  const DType working = stays_half ? result : std::max({DType::F32, result, scale.dtype()});
  Value centered = convert(codes, working);
  if (zero != nullptr) centered = centered - grouping.spread(ir::value_like(centered, *zero), "zero point", working);
  return convert(centered * grouping.spread(scale, "scale", working), result);
}

}  // namespace

Value quantize(const Value& x, const Value& scale, DType dtype, const QuantizeOptions& options) {
  const ir::Grouping grouping{"quantize", x.type(), options.block};
  grouping.check_scale(scale);
  const auto range = finite_range(dtype);
  if (!range) grouping.refuse(format("codes are integers or floats of 4 or 8 bits, not {}", name_of(dtype)));
  const Value wide = convert(x, std::max({DType::F32, x.dtype(), scale.dtype()}));
  const Value scaled = wide / grouping.spread(scale, "scale", wide.dtype());
  return convert(clamp(ir::is_float(dtype) ? scaled : round_even(scaled), range->first, range->second), dtype);
}

Value dequantize(const Value& codes, const Value& scale, const DequantizeOptions& options) {
  return dequantize_around(codes, scale, nullptr, options);
}

Value dequantize(const Value& codes, const Value& scale, const ValueOrNumber& zero, const DequantizeOptions& options) {
  return dequantize_around(codes, scale, &zero, options);
}

}  // namespace fusemm
