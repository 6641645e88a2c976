#include "passes/analysis/numbers.h"

#include <algorithm>
#include <cmath>

namespace fusemm::passes {
namespace {

Range around_zero(int bits) { return {-std::ldexp(1, bits), std::ldexp(1, bits)}; }

}  // namespace

Range hull(const Range& first, const Range& second) {
  return {std::min(first.least, second.least), std::max(first.most, second.most)};
}

Range range_of(DType dtype) {
  switch (dtype) {
    case DType::Pred: return {0, 1};
    case DType::E5M2: return around_zero(3);
    case DType::E4M3: return around_zero(4);
    case DType::BF16: return around_zero(8);
    case DType::F16: return around_zero(11);
    case DType::F32: return around_zero(24);
    case DType::F64: return around_zero(53);
    default: break;
  }
  const double count = std::ldexp(1, bits_of(dtype));
  return ir::is_unsigned(dtype) ? Range{0, count - 1} : Range{-count / 2, count / 2 - 1};
}

bool holds(DType to, DType from) {
  if (!ir::is_float(from)) return range_of(to).contains(range_of(from));
  return to == from || (ir::is_float(to) && bits_of(to) > bits_of(from));
}

bool can_skip_conversion(DType from, DType via, DType to) {
  // An integer wraps into a narrower one where a float saturates.
  return holds(via, from) && (ir::is_float(from) == ir::is_float(via) || ir::is_float(to) || holds(to, from));
}

bool has_floats(const ir::Graph& graph, const ir::Node& node) {
  return ir::is_float(node.type.dtype) ||
         std::ranges::any_of(node.operands, [&](ir::NodeId id) { return ir::is_float(graph[id].type.dtype); });
}

std::vector<int64_t> apply_to_each(const ir::Graph& graph, const ir::Node& node,
                                   const std::vector<std::vector<int64_t>>& operands) {
  const ir::Op op = node.op == ir::Op::Reduce ? node.get<ir::ReduceAttributes>().combiner : node.op;
  std::vector<int64_t> results(operands[0].size());
  std::vector<host::Scalar> each(operands.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    std::ranges::transform(operands, each.begin(), [&](const auto& all) { return all[i % all.size()]; });
    results[i] = std::get<int64_t>(host::apply(op, node.type.dtype, graph[node.operands.back()].type.dtype, each));
  }
  return results;
}

host::Scalar element_of(const Tensor& tensor, int64_t index) {
  return host::read_element(tensor.bytes().data(), ir::host_type(tensor.type().dtype), index);
}

std::optional<host::Scalar> uniform_value(const Tensor& tensor) {
  const auto bytes = tensor.bytes();
  if (bytes.empty()) return std::nullopt;
  const int64_t width = ir::bytes_of(tensor.type().dtype, 1);
  if (!std::equal(bytes.begin() + width, bytes.end(), bytes.begin())) return std::nullopt;
  return element_of(tensor, 0);
}

ir::Node scalar_constant(DType dtype, host::Scalar value) {
  auto tensor = std::make_shared<Tensor>(TensorType{dtype, {}});
  host::write_element(tensor->bytes().data(), ir::host_type(dtype), 0, host::convert(value, dtype));
  return {.op = ir::Op::Constant, .type = tensor->type(), .attributes = ir::ConstantAttributes{tensor}};
}

}  // namespace fusemm::passes
