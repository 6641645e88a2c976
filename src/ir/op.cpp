#include "ir/op.h"

#include <algorithm>
#include <array>
#include <limits>

#include "support/text.h"

namespace fusemm::ir {
namespace {

// In the order of Op.
// clang-format off
constexpr auto kNames = std::to_array<std::string_view>({
    "parameter", "constant", "iota",
    "convert", "bitcast-convert", "abs", "negate", "sign", "not", "floor", "ceil", "round-nearest-even",
    "round-nearest-afz", "is-finite", "exponential", "exponential-minus-one", "log", "log-plus-one", "logistic", "tanh",
    "erf", "erfc", "sqrt", "rsqrt", "cbrt", "sine", "cosine", "tan",
    "add", "subtract", "multiply", "divide", "remainder", "power", "atan2", "maximum", "minimum", "and", "or", "xor",
    "shift-left", "shift-right-logical", "shift-right-arithmetic",
    "compare", "compare", "compare", "compare", "compare", "compare",
    "select", "clamp",
    "broadcast", "reshape", "transpose", "slice", "reverse", "pad", "concatenate", "dynamic-slice",
    "dynamic-update-slice", "gather", "scatter",
    "dot", "reduce", "row-groups", "top-k-indices", "route", "decode-attention", "decode-attention-log-sum-exp",
});
// clang-format on
static_assert(kNames[static_cast<int>(Op::Reduce)] == "reduce");

constexpr auto kDirections = std::to_array<std::string_view>({"EQ", "NE", "LT", "LE", "GT", "GE"});

}  // namespace

std::string_view name_of(Op op) { return kNames.at(static_cast<std::size_t>(op)); }

std::optional<Op> op_named(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end() || name == "compare") return std::nullopt;
  return static_cast<Op>(found - kNames.begin());
}

std::string_view direction_of(Op comparison) {
  return kDirections.at(static_cast<std::size_t>(comparison) - static_cast<std::size_t>(Op::Equal));
}

std::optional<Op> comparison_named(std::string_view direction) {
  const auto* found = std::ranges::find(kDirections, direction);
  if (found == kDirections.end()) return std::nullopt;
  return static_cast<Op>(static_cast<int>(Op::Equal) + (found - kDirections.begin()));
}

double identity_of(Op combiner, DType dtype) {
  // Infinity saturates to the ends of an integer type.
  const bool is_bounded = is_float(dtype) && !info(dtype).has_inf;
  const double top = is_bounded ? largest(dtype) : std::numeric_limits<double>::infinity();
  switch (combiner) {
    case Op::Add:
    case Op::Or:
    case Op::Xor: return 0;
    case Op::Multiply: return 1;
    case Op::And: return is_unsigned(dtype) ? top : -1;
    case Op::Maximum: return info(dtype).has_inf ? -top : lowest(dtype);
    case Op::Minimum: return top;
    default: fail("{} cannot combine a reduction", name_of(combiner));
  }
}

}  // namespace fusemm::ir
