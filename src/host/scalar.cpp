#include "host/scalar.h"

#include <array>

#include "host/lanes.h"
#include "support/text.h"

namespace fusemm::host {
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
  if (!ir::is_pointwise(op) || operands.size() != ir::arity_of(op)) {
    fail("{} is not a pointwise operation of {} operands", name_of(op), operands.size());
  }
  std::array<Lane, 3> in{};
  for (std::size_t i = 0; i < operands.size(); ++i) in[i] = to_lane(operands[i]);
  const std::array<const Lane*, 3> pointers{in.data(), &in[1], &in[2]};
  Lane out{};
  apply_lanes(op, result, operand, pointers, {&out, 1});
  return to_scalar(out, result);
}

Scalar identity_of(Op combiner, DType dtype) { return convert(ir::identity_of(combiner, dtype), dtype); }

Scalar read_element(const std::byte* memory, DType dtype, int64_t index) {
  Lane lane{};
  read_lanes(memory, dtype, index, 1, {&lane, 1});
  return to_scalar(lane, dtype);
}

void write_element(std::byte* memory, DType dtype, int64_t index, Scalar value) {
  const Lane lane = to_lane(convert(value, dtype));
  write_lanes(memory, dtype, index, 1, {&lane, 1});
}

Scalar element_of(const Tensor& tensor, int64_t index) {
  Lane lane{};
  read_lanes(tensor, index, {&lane, 1});
  return to_scalar(lane, tensor.type().dtype);
}

void set_element(Tensor& tensor, int64_t index, Scalar value) {
  const Lane lane = to_lane(convert(value, tensor.type().dtype));
  write_lanes(tensor, index, {&lane, 1});
}

}  // namespace fusemm::host
