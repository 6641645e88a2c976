// Of fusemm/ops.h: scales by blocks.

#include <algorithm>
#include <limits>

#include "fusemm/ops.h"
#include "ir/public.h"
#include "ops/grouping.h"
#include "support/text.h"

namespace fusemm {
namespace {

std::optional<std::pair<double, double>> finite_range(DType dtype) {
  const bool is_code = bits_of(dtype) <= 8 && (ir::is_integer(dtype) || ir::info(dtype).mantissa > 0);
  if (!is_code) return std::nullopt;
  return {{ir::lowest(dtype), ir::largest(dtype)}};
}

Value to_codes(const Value& scaled, DType dtype) {
  const auto [least, most] = finite_range(dtype).value();
  return convert(clamp(ir::is_float(dtype) ? scaled : round_even(scaled), least, most), dtype);
}

Value dequantize_around(const Value& codes, const Value& scale, const ValueOrNumber* zero,
                        const DequantizeOptions& options) {
  const ops::Grouping grouping{"dequantize", codes.type(), options.block};
  grouping.check_scale(scale);
  const DType result = options.result_type.value_or(ir::is_narrow_float(scale.dtype()) ? DType::BF16 : scale.dtype());
  if (!ir::is_float(result)) grouping.refuse(format("the result must be a float, not {}", name_of(result)));
  // Codes of 8 bits or fewer are exact in a 16-bit float, so one multiplication there rounds only once.
  const bool stays_half = ir::is_half(result) && bits_of(codes.dtype()) <= 8 && ir::holds(result, codes.dtype()) &&
                          ir::holds(result, scale.dtype());
  const DType working = stays_half ? result : ir::promote(DType::F32, result, scale.dtype());
  Value centered = convert(codes, working);
  if (zero != nullptr) centered = centered - grouping.spread(ir::value_like(centered, *zero), "zero point", working);
  return convert(centered * grouping.spread(scale, "scale", working), result);
}

Value scale_for(const Value& largest, DType dtype) {
  const Value step = convert(largest, DType::F32) / finite_range(dtype).value().second;
  return maximum(step, std::numeric_limits<float>::min());
}

QuantizedValue quantize_blocks(const Value& x, DType dtype, const Shape& block) {
  Shape counts, padding, padded, split;
  Axes within;
  for (int64_t i = 0; i < x.rank(); ++i) {
    counts.push_back(ceil_div(x.shape()[i], block[i]));
    padded.push_back(counts[i] * block[i]);
    padding.push_back(padded[i] - x.shape()[i]);
    split.push_back(counts[i]);
    if (block[i] == 1) continue;
    within.push_back(std::ssize(split));
    split.push_back(block[i]);
  }
  // Zeros fill up the last blocks, and are cut from the codes: a matmul can read those where they are.
  const Shape origin(x.rank(), 0);
  const Value blocks = reshape(pad(x, 0, origin, padding), split);
  const Value scale = scale_for(amax(blocks, within, true), dtype);
  const Value codes = to_codes(blocks / convert(scale, blocks.dtype()), dtype);
  return {slice(reshape(codes, padded), origin, x.shape()), reshape(scale, counts), block};
}

}  // namespace

Value quantize(const Value& x, const Value& scale, DType dtype, const QuantizeOptions& options) {
  const ops::Grouping grouping{"quantize", x.type(), options.block};
  grouping.check_scale(scale);
  if (!finite_range(dtype))
    grouping.refuse(format("codes are integers or floats of 4 or 8 bits, not {}", name_of(dtype)));
  const Value wide = convert(x, ir::promote(DType::F32, x.dtype(), scale.dtype()));
  return to_codes(wide / grouping.spread(scale, "scale", wide.dtype()), dtype);
}

QuantizedValue quantize_dynamic(const Value& x, DType dtype, const DynamicQuantizeOptions& options) {
  const ops::Grouping grouping{"quantize_dynamic", x.type()};
  if (!ir::is_float(x.dtype())) grouping.refuse("takes only floats");
  if (!finite_range(dtype) || ir::is_unsigned(dtype)) {
    grouping.refuse(format("codes are f8e4m3fn, f8e5m2, f4e2m1fn, s8 or s4, not {}", name_of(dtype)));
  }
  const int64_t leading = x.rank() - std::ssize(options.block);
  if (leading < 0 || std::ranges::any_of(options.block, [](int64_t size) { return size < 0; })) {
    grouping.refuse(format("[{}] is not a block of this tensor; expected at most {} sizes, none negative",
                           join(options.block, ","), x.rank()));
  }
  const Value wide = convert(x, ir::promote(x.dtype(), DType::F32));
  if (options.block.empty()) {
    const Value scale = scale_for(amax(wide), dtype);
    return {quantize(wide, scale, dtype), scale};
  }
  Shape block(leading, 1);
  for (const int64_t wanted : options.block) {
    const int64_t size = x.shape()[block.size()];
    block.push_back(std::max<int64_t>(wanted == 0 ? size : std::min(wanted, size), 1));
  }
  return quantize_blocks(wide, dtype, block);
}

Value dequantize(const Value& codes, const Value& scale, const DequantizeOptions& options) {
  return dequantize_around(codes, scale, nullptr, options);
}

Value dequantize(const Value& codes, const Value& scale, const ValueOrNumber& zero, const DequantizeOptions& options) {
  return dequantize_around(codes, scale, &zero, options);
}

}  // namespace fusemm
