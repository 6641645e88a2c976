#include "passes/rewrite/recognize/emitter.h"

#include "passes/analysis/numbers.h"

namespace fusemm::passes {

using ir::Op;

NodeId Emitter::add(Op op, std::vector<NodeId> operands, TensorType type, ir::Attributes attributes) {
  return ir::add_inferred(target, {op, std::move(type), std::move(operands), std::move(attributes), name});
}

NodeId Emitter::filled(const TensorType& type, host::Scalar value) {
  return add(Op::Broadcast, {target.add(scalar_constant(type.dtype, value))}, type, ir::DimensionAttributes{});
}

NodeId Emitter::as_s32(NodeId x) {
  const TensorType type = type_of(x);
  if (!holds(DType::S32, type.dtype))
    x = add(Op::Clamp, {filled(type, int64_t{0}), x, filled(type, int64_t{INT32_MAX})});
  return convert(x, DType::S32);
}

NodeId Emitter::view(const Place& place, const Digits& digits, const Shape& shape) {
  const TensorType& type = source[place.node].type;
  const auto arrangement = arrange(place.index, type.elements(), digits);
  if (!arrangement) {
    has_failed = true;
    return filled({type.dtype, shape}, int64_t{0});
  }
  NodeId x = add(Op::Reshape, {renamed[place.node]}, {type.dtype, arrangement->whole});
  x = add(Op::Reshape, {add(Op::Slice, {x}, {}, arrangement->slice)}, {type.dtype, arrangement->pieces});
  x = add(Op::Transpose, {x}, {}, ir::DimensionAttributes{arrangement->order});
  x = add(Op::Broadcast, {x}, {type.dtype, arrangement->spread}, ir::DimensionAttributes{arrangement->places});
  return add(Op::Reshape, {x}, {type.dtype, shape});
}

}  // namespace fusemm::passes
