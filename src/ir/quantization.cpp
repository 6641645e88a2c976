// Of fusemm/ops.h: scales by blocks.

#include <algorithm>

#include "fusemm/ops.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm {
namespace {

// `count` if it divides `size`. Otherwise something that does, to suggest in its place.
int64_t nearest_divisor(int64_t size, int64_t count) {
  constexpr int64_t kFarthest = 1024;
  for (int64_t distance = 0; distance < kFarthest; ++distance) {
    for (const int64_t candidate : {count + distance, count - distance}) {
      if (candidate > 0 && size % candidate == 0) return candidate;
    }
  }
  return std::max<int64_t>(size, 1);
}

// A tensor that is being cut into blocks.
struct Grouping {
  std::string_view caller;
  TensorType type;
  Shape given_block;

  [[noreturn]] void refuse(std::string_view cause) const { fail("{}({}): {}", caller, to_string(type), cause); }

  // The size of the block that each element of `factor` covers, when it has `counts` elements in each dimension.
  Shape block_for(const Value& factor, std::string_view role, const Shape& counts) const {
    const int64_t leading = std::ssize(type.shape) - std::ssize(given_block);
    Shape block;
    Shape expected;
    for (int64_t i = 0; i < std::ssize(type.shape); ++i) {
      const int64_t size = type.shape[i];
      const int64_t wanted = i >= leading ? given_block[i - leading] : size / nearest_divisor(size, counts[i]);
      block.push_back(std::max<int64_t>(std::min(wanted, size), 1));
      expected.push_back(size == 0 && counts[i] == 1 ? 1 : ceil_div(size, block[i]));
    }
    if (counts == expected) return block;
    const std::string found = format("the {} is {}", role, to_string(factor.type()));
    if (!given_block.empty())
      refuse(format("{}, but blocks of [{}] need shape [{}]", found, join(given_block, ","), join(expected, ",")));
    refuse(
        format("{}, which fits no grouping; expected a shape such as [{}], whose sizes divide those of the tensor, or "
               "a block size if the last block is partial",
               found, join(expected, ",")));
  }

  // `factor` with each element repeated over its block.
  Value spread(const Value& factor, std::string_view role, DType dtype) const {
    const Shape& shape = type.shape;
    if (given_block.size() > shape.size() || std::ranges::any_of(given_block, [](int64_t size) { return size < 1; })) {
      refuse(format("[{}] is not a block of this tensor", join(given_block, ",")));
    }
    if (factor.rank() == 0) return broadcast_to(convert(factor, dtype), shape);
    if (factor.rank() > std::ssize(shape)) {
      refuse(format("the {} is {}; expected at most {} dimensions", role, to_string(factor.type()), shape.size()));
    }
    Shape counts = factor.shape();
    counts.resize(shape.size(), 1);
    const Shape block = block_for(factor, role, counts);

    Shape split;
    Shape covered;
    Axes places;
    for (std::size_t i = 0; i < shape.size(); ++i) {
      const bool repeats = counts[i] > 1 && block[i] > 1;
      if (i < factor.shape().size()) places.push_back(std::ssize(split));
      split.push_back(repeats ? counts[i] : shape[i]);
      if (repeats) split.push_back(block[i]);
      covered.push_back(repeats ? counts[i] * block[i] : shape[i]);
    }
    const Value repeated = reshape(broadcast_in_dim(convert(factor, dtype), split, places), covered);
    return slice(repeated, Shape(shape.size(), 0), shape);
  }

  void check_scale(const Value& scale) const {
    if (!ir::is_float(scale.dtype())) refuse(format("the scale is {}, but must be a float", to_string(scale.type())));
  }
};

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
  const Grouping grouping{"dequantize", codes.type(), options.block};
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
  const Grouping grouping{"quantize", x.type(), options.block};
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
