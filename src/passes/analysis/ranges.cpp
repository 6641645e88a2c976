#include "passes/analysis/ranges.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>

#include "passes/analysis/index.h"

namespace fusemm::passes {
namespace {

using ir::Op;

// Wider bounds are not kept, as doubles may have rounded them.
constexpr Range kExact{-0x1p32, 0x1p32};

bool is_one_number(const Range& range) { return range.least == range.most; }

Range greater(const Range& x, const Range& y) { return {std::max(x.least, y.least), std::max(x.most, y.most)}; }
Range lesser(const Range& x, const Range& y) { return {std::min(x.least, y.least), std::min(x.most, y.most)}; }

Range divided(const Range& x, double divisor) { return {std::floor(x.least / divisor), std::floor(x.most / divisor)}; }

std::optional<Range> combined(Op op, const Range& x, const Range& y) {
  const bool are_natural = x.least >= 0 && y.least >= 0;
  switch (op) {
    case Op::Add: return x - (Range{} - y);
    case Op::Subtract: return x - y;
    case Op::Maximum: return greater(x, y);
    case Op::Minimum: return lesser(x, y);
    case Op::And:
      if (x.least < 0 && y.least < 0) return std::nullopt;
      return Range{0, std::min(x.least < 0 ? y.most : x.most, y.least < 0 ? x.most : y.most)};
    case Op::Or:
    case Op::Xor:
      if (!are_natural || !kExact.contains(hull(x, y))) return std::nullopt;
      return Range{0, static_cast<double>(std::bit_ceil(static_cast<uint64_t>(hull(x, y).most) + 1) - 1)};
    case Op::Remainder: return are_natural && y.least > 0 ? std::optional(Range{0, y.most - 1}) : std::nullopt;
    case Op::Divide:
      return are_natural && y.least > 0 && is_one_number(y) ? std::optional(divided(x, y.least)) : std::nullopt;
    case Op::ShiftRightLogical:
      if (!are_natural || !is_one_number(y) || y.most >= 64) return std::nullopt;
      return divided(x, std::exp2(y.least));
    default: return std::nullopt;
  }
}

std::optional<Range> before_wrapping(const ir::Node& node, std::span<const Range> operands) {
  switch (node.op) {
    case Op::Constant: {
      const auto value = uniform_value(node.literal());
      return value ? std::optional(Range{host::to_double(*value), host::to_double(*value)}) : std::nullopt;
    }
    case Op::Convert:
    case Op::DynamicSlice:
    case Op::Gather: return operands[0];
    case Op::Pad:
    case Op::Concatenate: return std::accumulate(operands.begin(), operands.end(), operands[0], hull);
    case Op::Select: return hull(operands[1], operands[2]);
    case Op::Clamp: return lesser(greater(operands[0], operands[1]), operands[2]);
    default: break;
  }
  if (is_view(node.op)) return operands[0];
  return ir::is_pointwise(node.op) && operands.size() == 2 ? combined(node.op, operands[0], operands[1]) : std::nullopt;
}

}  // namespace

std::vector<Range> find_ranges(const ir::Graph& graph) {
  std::vector<Range> ranges;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    std::vector<Range> operands;
    for (const NodeId operand : node.operands) operands.push_back(ranges[operand]);
    const Range all = range_of(node.type.dtype);
    const std::optional<Range> range = has_floats(graph, node) ? std::nullopt : before_wrapping(node, operands);
    ranges.push_back(range && all.contains(*range) && kExact.contains(*range) ? *range : all);
  }
  return ranges;
}

}  // namespace fusemm::passes
