#include "passes/analysis/tables.h"

#include <algorithm>
#include <map>
#include <set>

#include "passes/analysis/numbers.h"
#include "passes/analysis/traits.h"

namespace fusemm::passes {
namespace {

using ir::Op;
using Values = std::vector<int64_t>;

// Enough for a table along any layer's K, and little enough to evaluate in milliseconds.
constexpr int64_t kMostElements = 1 << 16;
constexpr std::size_t kMostInstructions = 48;
constexpr int64_t kLargestValue = 1 << 30;

bool can_evaluate(const ir::Graph& graph, const ir::Node& node) {
  const int64_t count = node.type.elements();
  if (ir::is_float(node.type.dtype) || count == 0 || count > kMostElements) return false;
  return node.op == Op::Constant || node.op == Op::Iota || is_view(node.op) || ir::is_pointwise(node.op) ||
         (node.op == Op::Reduce && reduced_count(graph, node) == 1);
}

// The table and all that it is made from, operands first. Empty if it cannot be evaluated.
std::set<NodeId> recipe_of(const ir::Graph& graph, NodeId table) {
  std::set<NodeId> recipe;
  for (std::vector<NodeId> stack{table}; !stack.empty();) {
    const NodeId id = stack.back();
    stack.pop_back();
    if (!recipe.insert(id).second) continue;
    if (recipe.size() > kMostInstructions || !can_evaluate(graph, graph[id])) return {};
    stack.insert(stack.end(), graph[id].operands.begin(), graph[id].operands.end());
  }
  return recipe;
}

Values values_of(const Index& index, int64_t count) {
  const plan::Access access = to_access(0, DType::S64, index);
  Values values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = access.offset({0, 0, i});
  return values;
}

std::optional<Values> evaluate(const ir::Graph& graph, NodeId id, const std::map<NodeId, Values>& known) {
  const ir::Node& node = graph[id];
  const int64_t count = node.type.elements();
  if (node.op == Op::Constant) {
    Values values(count);
    const Tensor& tensor = node.literal();
    for (int64_t i = 0; i < count; ++i) values[i] = std::get<int64_t>(host::element_of(tensor, i));
    return values;
  }
  std::vector<Values> operands;
  for (const NodeId operand : node.operands) operands.push_back(known.at(operand));
  if (node.op != Op::Iota && !is_view(node.op)) return apply_to_each(graph, node, operands);

  const Index each = Index::variable(Column, count);
  const Index source =
      node.op == Op::Iota ? project(node.type.shape, node.dimensions(), each) : source_of(graph, id, each);
  if (!source.is_known()) return std::nullopt;
  Values values = values_of(source, count);
  for (int64_t& value : values)
    value = node.op == Op::Iota ? std::get<int64_t>(host::convert(value, node.type.dtype)) : operands[0][value];
  return values;
}

// Each digit lasts for as long as the values move in equal steps.
Index fit_digits(const Values& values) {
  const auto is_small = [](int64_t value) { return -kLargestValue <= value && value <= kLargestValue; };
  if (!std::ranges::all_of(values, is_small)) return Index::unknown();
  const int64_t extent = std::ssize(values);
  std::vector<Digit> digits;
  for (int64_t divisor = 1; divisor < extent; divisor *= digits.back().modulus) {
    const int64_t stride = values[divisor] - values[0];
    int64_t count = 2;
    while (count * divisor < extent && values[count * divisor] == values[0] + count * stride) ++count;
    digits.push_back({Column, divisor, count, extent, stride});
  }
  const Index index(values[0], std::move(digits));
  return values_of(index, extent) == values ? index : Index::unknown();
}

}  // namespace

Index tabulate(const ir::Graph& graph, NodeId table) {
  std::map<NodeId, Values> known;
  for (const NodeId id : recipe_of(graph, table)) {
    std::optional<Values> values = evaluate(graph, id, known);
    if (!values) return Index::unknown();
    known[id] = *std::move(values);
  }
  return known.empty() ? Index::unknown() : fit_digits(known.at(table));
}

}  // namespace fusemm::passes
