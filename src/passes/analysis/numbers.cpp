#include "passes/analysis/numbers.h"

#include <algorithm>

namespace fusemm::passes {

Range hull(const Range& first, const Range& second) {
  return {std::min(first.least, second.least), std::max(first.most, second.most)};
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

std::optional<host::Scalar> uniform_value(const Tensor& tensor) {
  const auto bytes = tensor.bytes();
  if (bytes.empty()) return std::nullopt;
  const int64_t width = ir::bytes_of(tensor.type().dtype, 1);
  if (!std::equal(bytes.begin() + width, bytes.end(), bytes.begin())) return std::nullopt;
  return host::element_of(tensor, 0);
}

ir::Node scalar_constant(DType dtype, host::Scalar value) {
  auto tensor = std::make_shared<Tensor>(TensorType{dtype, {}});
  host::set_element(*tensor, 0, value);
  return {.op = ir::Op::Constant, .type = tensor->type(), .attributes = ir::ConstantAttributes{tensor}};
}

}  // namespace fusemm::passes
