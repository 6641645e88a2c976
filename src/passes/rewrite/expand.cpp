#include "passes/rewrite/expand.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "ir/attention.h"
#include "ir/graph.h"
#include "ir/layout.h"
#include "passes/analysis/index.h"
#include "passes/analysis/numbers.h"
#include "passes/analysis/traits.h"

namespace fusemm::passes {
namespace {

using ir::Op;

// The length of the pieces of a long reduction, if none down to a quarter of it divides the whole.
constexpr int64_t kPiece = 8192;

int64_t piece_length(int64_t count) {
  for (int64_t length = kPiece; length >= kPiece / 4; length -= 8) {
    if (count % length == 0) return length;
  }
  return kPiece;
}

class Expander {
 public:
  explicit Expander(bool batch_invariant) : batch_invariant_(batch_invariant) {}

  ir::Graph run(const ir::Graph& source) {
    ir::rebuild(source, graph_, [&](NodeId /*id*/, ir::Node node, const auto& /*renamed*/) {
      name_ = node.name;
      if (node.op == Op::RowGroups) node.operands.push_back(spell_row_groups(node));
      return add_expanded(std::move(node));
    });
    return std::move(graph_);
  }

 private:
  NodeId add(Op op, std::vector<NodeId> operands, TensorType type = {}, ir::Attributes attributes = {}) {
    return ir::add_inferred(graph_, {op, std::move(type), std::move(operands), std::move(attributes), name_});
  }

  NodeId add_expanded(ir::Node node) {
    if (node.op == Op::Dot && node.type.dtype == DType::S64) return multiply_and_reduce(node);
    if (node.op == Op::Concatenate) return concatenate_in_stages(std::move(node));
    if (!ir::is_attention(node.op) || has_room_for_keys(node)) return add_or_split(std::move(node));
    const double over_no_keys = node.op == Op::Attention ? 0 : -std::numeric_limits<double>::infinity();
    return add(Op::Broadcast, {graph_.add(scalar_constant(node.type.dtype, over_no_keys))}, node.type,
               ir::DimensionAttributes{});
  }

  // One kernel has room for only so many addresses, and takes long to compile well before that.
  NodeId concatenate_in_stages(ir::Node node) {
    while (std::ssize(node.operands) > kMostConcatenated) {
      const std::vector<NodeId> parts = std::exchange(node.operands, {});
      for (auto first = parts.begin(); first != parts.end();) {
        const auto end = first + std::min(kMostConcatenated, parts.end() - first);
        node.operands.push_back(add(Op::Concatenate, {std::exchange(first, end), end}, {}, node.attributes));
      }
    }
    return graph_.add(std::move(node));
  }

  bool has_room_for_keys(const ir::Node& attention) const {
    const ir::AttentionSizes sizes = ir::attention_sizes(graph_, attention);
    return sizes.requests > 0 && sizes.pages > 0 && sizes.capacity() > 0;
  }

  NodeId add_or_split(ir::Node node) {
    if (node.op != Op::Reduce) return graph_.add(std::move(node));
    const int64_t rows = node.type.elements();
    const int64_t count = reduced_count(graph_, node);
    const bool is_split = rows > 0 && is_lopsided(rows, count, batch_invariant_) &&
                          !(rows == 1 && fits_grid_maximum(node)) &&
                          !((fits_grid_maximum(node) || is_wide_maximum(node)) && follows_matmul(node.operands[0]));
    return is_split ? reduce_twice(node, rows, count) : graph_.add(std::move(node));
  }

  // A guess at whether an epilogue will take a reduction of this instruction.
  bool follows_matmul(NodeId id) const {
    return find_source(graph_, id, [&](NodeId each) { return graph_[each].op == Op::Dot; }).has_value();
  }

  NodeId reduce_twice(const ir::Node& node, int64_t rows, int64_t count) {
    auto [reduced, combiner] = node.get<ir::ReduceAttributes>();
    std::ranges::sort(reduced);
    const Dims kept = ir::other_dimensions(std::ssize(graph_[node.operands[0]].type.shape), reduced);
    const DType dtype = ir::is_float(node.type.dtype) ? ir::promote(node.type.dtype, DType::F32) : node.type.dtype;
    const int64_t length = piece_length(count);
    const int64_t pieces = ceil_div(count, length);
    const NodeId identity = graph_.add(scalar_constant(dtype, host::identity_of(combiner, dtype)));

    NodeId x = add(Op::Convert, {node.operands[0]}, {dtype});
    x = add(Op::Transpose, {x}, {}, ir::DimensionAttributes{ir::concatenated(kept, reduced)});
    x = add(Op::Reshape, {x}, {dtype, {rows, count}});
    if (pieces * length > count) {
      x = add(Op::Pad, {x, identity}, {}, ir::PadAttributes{{0, 0}, {0, pieces * length - count}, {0, 0}});
    }
    x = add(Op::Reshape, {x}, {dtype, {rows, pieces, length}});
    x = add(Op::Reduce, {x, identity}, {}, ir::ReduceAttributes{{2}, combiner});
    x = add(Op::Reduce, {x, add(Op::Convert, {node.operands[1]}, {dtype})}, {}, ir::ReduceAttributes{{1}, combiner});
    return add(Op::Reshape, {add(Op::Convert, {x}, {node.type.dtype})}, node.type);
  }

  // For any step but the matmul's own: a row's group is the number of groups that end at or before it.
  NodeId spell_row_groups(const ir::Node& node) {
    const int64_t groups = graph_[node.operands[0]].type.elements();
    const auto spread = [&](NodeId x, int64_t rows, const Dims& dimensions) {
      return add(Op::Broadcast, {x}, {DType::S64, {rows, groups}}, ir::DimensionAttributes{dimensions});
    };
    const auto iota = [&](int64_t rows, int64_t axis) {
      return add(Op::Iota, {}, {DType::S64, {rows, groups}}, ir::DimensionAttributes{{axis}});
    };
    const auto whole = [&](int64_t number) { return graph_.add(scalar_constant(DType::S64, number)); };
    const auto sum_where = [&](NodeId condition, NodeId terms) {
      const NodeId kept = add(Op::Multiply, {add(Op::Convert, {condition}, {DType::S64}), terms});
      return add(Op::Reduce, {kept, whole(0)}, {}, ir::ReduceAttributes{{1}, Op::Add});
    };
    const NodeId given = spread(add(Op::Convert, {node.operands[0]}, {DType::S64}), groups, {1});
    const NodeId counts = add(Op::Maximum, {given, spread(whole(0), groups, {})});
    const NodeId ends = sum_where(add(Op::LessEqual, {iota(groups, 1), iota(groups, 0)}), counts);

    const int64_t rows = node.type.elements();
    const NodeId has_ended = add(Op::LessEqual, {spread(ends, rows, {1}), iota(rows, 0)});
    const NodeId is_not_last = add(Op::Less, {iota(rows, 1), spread(whole(groups - 1), rows, {})});
    return add(Op::Convert, {sum_where(has_ended, add(Op::Convert, {is_not_last}, {DType::S64}))}, {DType::S32});
  }

  NodeId multiply_and_reduce(const ir::Node& dot) {
    const std::array dimensions{operand_dimensions(graph_, dot, 0), operand_dimensions(graph_, dot, 1)};
    const int64_t rank = std::ssize(dot.type.shape);
    const Shape contracting = ir::pick(graph_[dot.operands[0]].type.shape, dimensions[0][Column]);
    const TensorType wide{DType::S64, ir::concatenated(dot.type.shape, contracting)};
    std::vector<NodeId> factors;
    for (const int side : {0, 1}) {
      const int64_t first_free = std::ssize(dimensions[0][Batch]) + side * std::ssize(dimensions[0][Row]);
      const Point first{0, first_free, rank};
      Dims places(graph_[dot.operands[side]].type.shape.size());
      for (const Axis axis : plan::kAxes) {
        for (int64_t place = first[axis]; const int64_t dimension : dimensions[side][axis]) places[dimension] = place++;
      }
      const NodeId widened = add(Op::Convert, {dot.operands[side]}, {DType::S64});
      factors.push_back(add(Op::Broadcast, {widened}, wide, ir::DimensionAttributes{places}));
    }
    const NodeId zero = graph_.add(scalar_constant(DType::S64, int64_t{0}));
    const Dims summed = ir::other_dimensions(std::ssize(wide.shape), ir::all_dimensions(rank));
    return add_or_split(
        {Op::Reduce, dot.type, {add(Op::Multiply, factors), zero}, ir::ReduceAttributes{summed}, name_});
  }

  bool batch_invariant_;
  ir::Graph graph_;
  std::string name_;
};

}  // namespace

ir::Graph expand(const ir::Graph& graph, bool batch_invariant) { return Expander(batch_invariant).run(graph); }

}  // namespace fusemm::passes
