// Runs the reference with a mask beside each value, which is true where the value is unspecified.

#include <algorithm>

#include "eval/evaluate.h"
#include "eval/operations.h"

namespace fusemm::eval {
namespace {

using ir::Op;

constexpr std::byte kTrue{1};

struct Marked {
  Tensor value, mask;

  bool has_marks() const { return std::ranges::count(mask.bytes(), kTrue) > 0; }
};

using MarkedOperands = std::span<const Marked* const>;

bool is_masked_matmul(const ir::Node& node) { return grouping_of(node) == ir::Grouped::Masked; }

Tensor uniform_mask(const Shape& shape, bool is_marked) {
  Tensor mask({DType::Pred, shape});
  if (is_marked) std::ranges::fill(mask.bytes(), kTrue);
  return mask;
}

void include(Tensor& mask, const Tensor& more) {
  std::ranges::transform(mask.bytes(), more.bytes(), mask.bytes().begin(), std::bit_or<>());
}

// The operands before the first that only steers the operation, as indices and counts do.
std::size_t data_operands(const ir::Node& node) {
  switch (node.op) {
    case Op::Attention:
    case Op::AttentionLogSumExp:
    case Op::TopK:
    case Op::Route:
    case Op::RowGroups: return 0;
    case Op::DynamicSlice:
    case Op::Gather: return 1;
    case Op::DynamicUpdateSlice:
    case Op::Scatter:
    case Op::Dot: return 2;
    default: return node.operands.size();
  }
}

Tensor inherited_mask(ir::Node node, MarkedOperands operands) {
  const auto is_marked = [](const Marked* operand) { return operand->has_marks(); };
  const std::size_t data = data_operands(node);
  const bool is_lost = std::ranges::any_of(operands.subspan(data), is_marked);
  Tensor mask = uniform_mask(node.type.shape, is_lost);
  if (is_lost || std::ranges::none_of(operands, is_marked)) return mask;

  node.type.dtype = DType::Pred;
  std::vector<const Tensor*> in;
  for (const Marked* operand : operands) in.push_back(in.size() < data ? &operand->mask : &operand->value);
  if (node.op == Op::Dot) {
    for (const int side : {0, 1}) {
      const Tensor ones = uniform_mask(in[side]->type().shape, true);
      std::vector<const Tensor*> other_side_only = in;
      other_side_only[side] = &ones;
      include(mask, evaluate_node(node, other_side_only));
    }
  } else if (node.op == Op::Select) {
    in[0] = &operands[0]->value;
    mask = evaluate_node(node, in);
    include(mask, operands[0]->mask);
  } else if (ir::is_pointwise(node.op)) {
    for (const Tensor* each : in) include(mask, *each);
  } else {
    if (node.op == Op::Reduce) std::get<ir::ReduceAttributes>(node.attributes).combiner = Op::Or;
    mask = evaluate_node(node, in);
  }
  return mask;
}

void mark_masked_rows(Tensor& mask, const Tensor& counts) {
  const Shape& shape = mask.type().shape;
  if (mask.bytes().empty()) return;
  const int64_t row_length = mask.type().elements() / (shape[0] * shape[1]);
  const auto row_at = [&](int64_t batch, int64_t row) {
    return mask.bytes().begin() + (batch * shape[1] + row) * row_length;
  };
  for (const host::RowRange& range : deal_rows(counts, shape[1], true)) {
    std::fill(row_at(range.batch, range.end), row_at(range.batch, shape[1]), kTrue);
  }
}

}  // namespace

void overwrite_unspecified(const ir::Graph& graph, std::span<const Tensor> inputs, std::span<Tensor> outputs) {
  bool has_masks = false;
  for (ir::NodeId id = 0; id < graph.size(); ++id) has_masks = has_masks || is_masked_matmul(graph[id]);
  if (!has_masks) return;

  const std::vector<ir::NodeId> last = last_uses(graph);
  std::vector<Marked> all(graph.size());
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (last[id] < 0) continue;
    std::vector<const Marked*> operands;
    std::vector<const Tensor*> values;
    for (const ir::NodeId operand : node.operands) values.push_back(&operands.emplace_back(&all[operand])->value);
    all[id] = {
        node.op == Op::Parameter ? inputs[node.get<ir::ParameterAttributes>().index] : evaluate_node(node, values),
        inherited_mask(node, operands)};
    if (is_masked_matmul(node)) mark_masked_rows(all[id].mask, *values[2]);
    for (const ir::NodeId operand : node.operands) {
      if (last[operand] == id) all[operand] = {};
    }
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto& [value, mask] = all[graph.results()[i].node];
    const int64_t width = ir::bytes_of(value.type().dtype, 1);
    for (int64_t at = 0; at < std::ssize(mask.bytes()); ++at) {
      if (mask.bytes()[at] == kTrue) std::copy_n(&value.bytes()[at * width], width, &outputs[i].bytes()[at * width]);
    }
  }
}

}  // namespace fusemm::eval
