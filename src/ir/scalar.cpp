#include "ir/scalar.h"

#include <array>
#include <limits>

#include "ir/lanes.h"
#include "support/text.h"

namespace fusemm::ir {
namespace {

// The widest type of the value's own sort.
DType widest_type(Scalar value) { return std::holds_alternative<double>(value) ? DType::F64 : DType::S64; }

}  // namespace

Scalar convert(Scalar value, DType to) {
  Lane lane = to_lane(value);
  convert_lanes({&lane, 1}, widest_type(value), to);
  return to_scalar(lane, to);
}

Scalar apply(Op op, DType result, DType operand, std::span<const Scalar> operands) {
  if (!is_pointwise(op) || operands.size() != arity_of(op)) {
    fail("{} is not a pointwise operation of {} operands", name_of(op), operands.size());
  }
  std::array<Lane, 3> in{};
  for (std::size_t i = 0; i < operands.size(); ++i) in[i] = to_lane(operands[i]);
  const std::array<const Lane*, 3> pointers{in.data(), &in[1], &in[2]};
  Lane out{};
  apply_lanes(op, result, operand, pointers, {&out, 1});
  return to_scalar(out, result);
}

Scalar identity_of(Op combiner, DType dtype) {
  // e4m3fn has no infinity; its extremes serve.
  const double top = dtype == DType::E4M3 ? 448 : std::numeric_limits<double>::infinity();
  switch (combiner) {
    case Op::Add:
    case Op::Or:
    case Op::Xor: return convert(0.0, dtype);
    case Op::Multiply: return convert(1.0, dtype);
    case Op::And: return convert(int64_t{-1}, dtype);
    case Op::Maximum: return convert(dtype == DType::Pred ? 0 : -top, dtype);
    case Op::Minimum: return convert(top, dtype);
    default: fail("{} cannot combine a reduction", name_of(combiner));
  }
}

Scalar read_element(const std::byte* memory, DType dtype, int64_t index) {
  Lane lane{};
  read_lanes(memory, dtype, index, 1, {&lane, 1});
  return to_scalar(lane, dtype);
}

void write_element(std::byte* memory, DType dtype, int64_t index, Scalar value) {
  const Lane lane = to_lane(convert(value, dtype));
  write_lanes(memory, dtype, index, 1, {&lane, 1});
}

}  // namespace fusemm::ir
