#include <algorithm>
#include <bit>

#include "ir/layout.h"
#include "passes/analysis/index.h"
#include "passes/analysis/numbers.h"
#include "passes/analysis/traits.h"
#include "passes/simplify/rewriter.h"

namespace fusemm::passes {
namespace {

using ir::Op;

bool is_zero(int64_t value) { return value == 0; }

bool changes_nothing(const ir::Node& node, const TensorType& operand) {
  if (node.type != operand) return false;
  switch (node.op) {
    case Op::Broadcast:
    case Op::Transpose: return std::ranges::is_sorted(node.dimensions());
    case Op::Reverse: return node.dimensions().empty();
    case Op::Pad: {
      const auto& pad = node.get<ir::PadAttributes>();
      return std::ranges::all_of(pad.low, is_zero) && std::ranges::all_of(pad.high, is_zero);
    }
    default: return node.op != Op::DynamicUpdateSlice && node.op != Op::Gather && node.op != Op::Scatter;
  }
}

bool same_bits(host::Scalar a, host::Scalar b) {
  const auto bits = [](auto number) { return std::bit_cast<int64_t>(number); };
  return std::visit(bits, a) == std::visit(bits, b);
}

}  // namespace

Rewriter::Rewrite Rewriter::rewrite_movement(const ir::Node& node) {
  const NodeId x = node.operands[0];
  if (changes_nothing(node, graph[x].type)) return x;
  if (const Rewrite scalar = scalar_of(x); scalar && (is_view(node.op) || node.op == Op::DynamicSlice)) {
    return spread(node, *scalar);
  }
  const bool repeats = graph[x].op == node.op;
  switch (node.op) {
    case Op::Broadcast: return rewrite_broadcast(node);
    case Op::Reshape: return repeats ? Rewrite(derive(node, Op::Reshape, graph[x].operands, node.type)) : std::nullopt;
    case Op::Transpose: {
      if (!repeats) return std::nullopt;
      const ir::DimensionAttributes both{ir::pick(graph[x].dimensions(), node.dimensions())};
      return derive(node, Op::Transpose, graph[x].operands, {}, both);
    }
    case Op::Pad:
    case Op::Concatenate: return convert_after_moving(node);
    case Op::DynamicSlice: return slice_before_computing(node);
    case Op::Gather: {
      const Rewrite repeated = repeat_instead_of_gathering(node);
      return repeated ? repeated : convert_after_gathering(node);
    }
    default: return std::nullopt;
  }
}

// A broadcast is left with an operand that is no broadcast and has no dimension of size 1, or becomes a reshape.
Rewriter::Rewrite Rewriter::rewrite_broadcast(const ir::Node& node) {
  const ir::Node operand = graph[node.operands[0]];
  const Dims& dimensions = node.dimensions();
  if (operand.op == Op::Broadcast) {
    const ir::DimensionAttributes both{ir::pick(dimensions, operand.dimensions())};
    return derive(node, Op::Broadcast, operand.operands, node.type, both);
  }
  Dims kept = dimensions;
  std::erase_if(kept, [&](int64_t i) { return node.type.shape[i] == 1; });
  if (node.type.elements() == operand.type.elements() && std::ranges::is_sorted(kept)) {
    return derive(node, Op::Reshape, node.operands, node.type);
  }
  if (kept == dimensions) return std::nullopt;
  const NodeId squeezed = derive(node, Op::Reshape, node.operands, {node.type.dtype, ir::pick(node.type.shape, kept)});
  return derive(node, Op::Broadcast, {squeezed}, node.type, ir::DimensionAttributes{kept});
}

// Quantized data is padded or joined in its own type, so that a matmul still sees that type.
Rewriter::Rewrite Rewriter::convert_after_moving(const ir::Node& node) {
  const ir::Node first = graph[node.operands[0]];
  if (!is_exact_conversion(graph, first)) return std::nullopt;
  const DType narrow = graph[first.operands[0]].type.dtype;
  std::vector<NodeId> operands;
  for (const NodeId id : node.operands) {
    const auto value = constant_of(id);
    if (value && same_bits(host::convert(host::convert(*value, narrow), node.type.dtype), *value)) {
      ir::Node like = graph[id];
      like.type.dtype = narrow;
      operands.push_back(spread(like, intern(scalar_constant(narrow, *value))));
    } else if (graph[id].op == Op::Convert && graph[graph[id].operands[0]].type.dtype == narrow) {
      operands.push_back(graph[id].operands[0]);
    } else {
      return std::nullopt;
    }
  }
  return derive(first, Op::Convert, {derive(node, node.op, std::move(operands), {}, node.attributes)}, node.type);
}

// scales[iota / 128] becomes views, through which a matmul sees the blocks.
Rewriter::Rewrite Rewriter::repeat_instead_of_gathering(const ir::Node& node) {
  const Index indices = table_of(node.operands[1]);
  if (indices.digits().size() != 1 || node.type.elements() == 0) return std::nullopt;
  const Digit run = indices.digits()[0];
  const Shape shape = graph[node.operands[0]].type.shape;
  const int64_t dimension = node.dimensions()[0];
  const bool repeats = run.divisor > 1 && run.modulus == 0 && run.stride == 1;
  if (!repeats || indices.least() < 0 || indices.most() >= shape[dimension]) return std::nullopt;

  const int64_t inner = ir::row_major_strides(shape)[dimension];
  const int64_t outer = product_of(shape) / (shape[dimension] * inner);
  const auto part = [&](NodeId x, int64_t length, int64_t start, int64_t count) {
    const NodeId flat = derive(node, Op::Reshape, {x}, {node.type.dtype, {outer, length, inner}});
    return derive(node, Op::Slice, {flat}, {},
                  ir::SliceAttributes{{0, start, 0}, {outer, start + count, inner}, {1, 1, 1}});
  };
  const NodeId used = part(node.operands[0], shape[dimension], indices.base(), run.count());
  const NodeId runs = derive(node, Op::Broadcast, {used}, {node.type.dtype, {outer, run.count(), run.divisor, inner}},
                             ir::DimensionAttributes{{0, 1, 3}});
  return derive(node, Op::Reshape, {part(runs, run.count() * run.divisor, 0, run.extent)}, node.type);
}

Rewriter::Rewrite Rewriter::convert_after_gathering(const ir::Node& node) {
  const ir::Node source = graph[node.operands[0]];
  if (!is_exact_conversion(graph, source)) return std::nullopt;
  const NodeId narrow = derive(node, Op::Gather, {source.operands[0], node.operands[1]}, {}, node.attributes);
  return derive(source, Op::Convert, {narrow}, node.type);
}

// A dynamic slice of a dequantized tensor, such as one layer of a stack, is taken from the data and the scales.
Rewriter::Rewrite Rewriter::slice_before_computing(const ir::Node& node) {
  ir::Node source = graph[node.operands[0]];
  const auto slice = [&](NodeId tensor, const Dims& dimensions) {
    std::vector<NodeId> operands{tensor};
    for (const int64_t i : dimensions) operands.push_back(node.operands[1 + i]);
    return derive(node, Op::DynamicSlice, std::move(operands), {.shape = ir::pick(node.type.shape, dimensions)});
  };
  Dims dimensions = ir::all_dimensions(std::ssize(node.type.shape));
  if (source.op == Op::Broadcast) {
    dimensions = source.dimensions();
  } else if (!is_exact_conversion(graph, source)) {
    const auto is_broadcast = [&](NodeId id) { return graph[id].op == Op::Broadcast; };
    const bool scales = source.op == Op::Multiply || source.op == Op::Divide || source.op == Op::Subtract;
    if (!scales || std::ranges::none_of(source.operands, is_broadcast)) return std::nullopt;
  }
  for (NodeId& operand : source.operands) operand = slice(operand, dimensions);
  source.type.shape = node.type.shape;
  return add(std::move(source));
}

NodeId Rewriter::add_sliced_matmul(const ir::Node& slice) {
  ir::Node dot = graph[slice.operands[0]];
  const auto& window = slice.get<ir::SliceAttributes>();
  std::array dimensions{operand_dimensions(graph, dot, 0), operand_dimensions(graph, dot, 1)};
  if (grouping_of(dot) != ir::Grouped::No) {
    // The counts are about all the groups and rows, so only columns can go.
    for (std::size_t i = 0; i <= dimensions[0][Batch].size(); ++i) {
      if (slice.type.shape[i] != dot.type.shape[i]) return add(slice);
    }
    if (grouping_of(dot) == ir::Grouped::Contiguous) dimensions[1][Batch].clear();
  }
  for (const int side : {0, 1}) {
    const Shape shape = graph[dot.operands[side]].type.shape;
    ir::SliceAttributes part{Dims(shape.size(), 0), shape, Dims(shape.size(), 1)};
    const std::array<int64_t, 2> first{0, std::ssize(dimensions[0][Batch]) + side * std::ssize(dimensions[0][Row])};
    for (const Axis axis : {Batch, Row}) {
      for (int64_t place = first[axis]; const int64_t i : dimensions[side][axis]) {
        part.start[i] = window.start[place];
        part.limit[i] = window.limit[place];
        part.step[i] = window.step[place++];
      }
    }
    dot.operands[side] = derive(slice, Op::Slice, {dot.operands[side]}, {}, part);
  }
  dot.type = slice.type;
  return add(std::move(dot));
}

}  // namespace fusemm::passes
