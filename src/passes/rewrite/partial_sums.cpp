#include "passes/rewrite/partial_sums.h"

// sum over g of (x[g] . w[g]) * s[g] is x . (w * s), in which s is a block scale and no partial sum is stored.

#include <algorithm>
#include <map>

#include "ir/graph.h"
#include "ir/layout.h"
#include "passes/analysis/index.h"
#include "passes/analysis/numbers.h"
#include "passes/analysis/traits.h"
#include "passes/rewrite/replace.h"

namespace fusemm::passes {
namespace {

using ir::Op;

// A factor of the partial sums. All dimensions here are the matmul's.
struct Scale {
  NodeId node = 0;
  Dims dimensions;  // One for each of the node's own that is not of size 1.
  bool is_inverse = false;
  int side = 0;  // The operand that it moves to.
};

struct PartialSums {
  NodeId dot = 0, total = 0;
  Dims summed;  // Sorted.
  Dims kept;    // In the order of the total's, without those of size 1.
  std::vector<Scale> scales;
};

// For each dimension of an operand, that of the matmul; -1 for K.
Dims places_in_matmul(const ir::Graph& graph, const ir::Node& dot, int side) {
  const auto own = operand_dimensions(graph, dot, side);
  Dims places(graph[dot.operands[side]].type.shape.size(), -1);
  int64_t place = 0;
  for (const int64_t dimension : own[Batch]) places[dimension] = place++;
  place += side * std::ssize(operand_dimensions(graph, dot, 0)[Row]);
  for (const int64_t dimension : own[Row]) places[dimension] = place++;
  return places;
}

bool contains(const Dims& dimensions, int64_t dimension) { return std::ranges::count(dimensions, dimension) > 0; }

// `values` has an entry for each dimension of `shape`. Gives those of the chosen dimensions that are not of size 1.
Dims pick_long(const Dims& values, const Shape& shape, Dims chosen) {
  std::erase_if(chosen, [&](int64_t i) { return shape[i] == 1; });
  return ir::pick(values, chosen);
}

Dims pick_long(const Dims& values, const Shape& shape) {
  return pick_long(values, shape, ir::all_dimensions(std::ssize(shape)));
}

// What a reshape that only moves dimensions of size 1 makes of an entry for each dimension.
Dims after_reshape(const Dims& values, const Shape& from, const Shape& to) {
  const Dims kept = pick_long(values, from);
  Dims moved;
  for (auto next = kept.begin(); const int64_t size : to) moved.push_back(size == 1 ? -1 : *next++);
  return moved;
}

class Finder {
 public:
  Finder(const ir::Graph& graph, std::span<const int> constants)
      : graph_(graph), users_(ir::only_users(graph)), traits_(analyze(graph, constants)) {}

  // Follows a matmul through conversions, transposes and factors to a sum over some of its batch dimensions.
  std::optional<PartialSums> follow(NodeId id) const {
    const ir::Node& dot = graph_[id];
    if (dot.op != Op::Dot || grouping_of(dot) != ir::Grouped::No || dot.type.elements() == 0) return std::nullopt;
    PartialSums sums{.dot = id};
    Dims order = ir::all_dimensions(std::ssize(dot.type.shape));
    for (; ir::is_half_or_single(graph_[id].type.dtype) && users_[id] >= 0; id = users_[id]) {
      const ir::Node& user = graph_[users_[id]];
      const Shape& shape = graph_[id].type.shape;
      if (user.op == Op::Reshape && pick_long(shape, shape) == pick_long(user.type.shape, user.type.shape)) {
        order = after_reshape(order, shape, user.type.shape);
      } else if (user.op == Op::Transpose) {
        order = ir::pick(order, user.dimensions());
      } else if (user.op == Op::Multiply || (user.op == Op::Divide && user.operands[0] == id)) {
        add_scales(user.operands[user.operands[0] == id ? 1 : 0], order, user.op == Op::Divide, sums);
      } else if (is_plain_sum(user)) {
        const Dims& reduced = user.get<ir::ReduceAttributes>().dimensions;
        sums.summed = pick_long(order, shape, reduced);
        std::ranges::sort(sums.summed);
        sums.kept = pick_long(order, shape, ir::other_dimensions(std::ssize(order), reduced));
        sums.total = users_[id];
        return can_join(sums) ? std::optional(sums) : std::nullopt;
      } else if (user.op != Op::Convert) {
        break;
      }
    }
    return std::nullopt;
  }

 private:
  bool is_plain_sum(const ir::Node& node) const {
    if (node.op != Op::Reduce || node.get<ir::ReduceAttributes>().combiner != Op::Add) return false;
    const ir::Node& initial = graph_[node.operands[1]];
    return initial.op == Op::Constant && initial.literal().at(0) == 0;
  }

  // A product of scales may hold some for each operand, and a single token's may be inside the broadcast.
  void add_scales(NodeId factor, const Dims& order, bool is_inverse, PartialSums& sums) const {
    for (std::vector<Scale> stack{{factor, order, is_inverse}}; !stack.empty();) {
      const Scale scale = stack.back();
      stack.pop_back();
      const ir::Node& node = graph_[scale.node];
      if (node.op == Op::Broadcast) {
        const Dims& own = node.dimensions();
        stack.push_back({node.operands[0], ir::pick(scale.dimensions, own), scale.is_inverse});
      } else if ((node.op == Op::Multiply || node.op == Op::Divide) && users_[scale.node] >= 0) {
        stack.push_back({node.operands[0], scale.dimensions, scale.is_inverse});
        stack.push_back({node.operands[1], scale.dimensions, scale.is_inverse != (node.op == Op::Divide)});
      } else {
        sums.scales.push_back({scale.node, pick_long(scale.dimensions, node.type.shape), scale.is_inverse});
      }
    }
  }

  DType data_type(NodeId id) const {
    while (is_view(graph_[id].op) || is_exact_conversion(graph_, graph_[id])) id = graph_[id].operands[0];
    return graph_[id].type.dtype;
  }

  // A wide operand would be written out scaled, and other pairs of codes would lose their 8-bit MMA.
  bool takes_block_scales(const ir::Node& dot, int side) const {
    const DType own = data_type(dot.operands[side]), other = data_type(dot.operands[1 - side]);
    if (bits_of(other) > 8) return bits_of(own) <= 8;
    return ir::is_fp8(other) && (ir::is_fp8(own) || ir::is_int4(own));
  }

  // Whether an operand's summed dimensions come just before its K, so that the two are one run of memory.
  bool has_groups_along_k(const PartialSums& sums, int side) const {
    const auto own = operand_dimensions(graph_, graph_[sums.dot], side);
    if (std::ranges::any_of(sums.summed, [&](int64_t i) { return i >= std::ssize(own[Batch]); })) return false;
    const Dims contracting = ir::concatenated(ir::pick(own[Batch], sums.summed), own[Column]);
    return std::ranges::adjacent_find(contracting, [](int64_t i, int64_t next) { return next != i + 1; }) ==
           contracting.end();
  }

  // Gives each scale its side.
  bool can_join(PartialSums& sums) const {
    const ir::Node& dot = graph_[sums.dot];
    const auto is_block_scale = [&](const Scale& scale) {
      return std::ranges::any_of(scale.dimensions, [&](int64_t i) { return contains(sums.summed, i); });
    };
    for (const int side : {0, 1}) {
      if (!has_groups_along_k(sums, side) || !holds(DType::F32, graph_[dot.operands[side]].type.dtype)) return false;
    }
    // Scales of rows have no choice, so they go first. Without weights, one that could go either way, as a single
    // token's can, then takes the side that has none.
    std::ranges::stable_sort(sums.scales, std::greater(), [](const Scale& scale) { return scale.dimensions.size(); });
    // Weights take the scales that never change and no others, or a single token would have them packed differently.
    const auto is_weight = [&](int side) { return traits_[dot.operands[side]].is_constant; };
    int free_side = 1;
    for (Scale& scale : sums.scales) {
      const auto takes = [&](int side) {
        const Dims places = places_in_matmul(graph_, dot, side);
        return !(is_weight(side) && traits_[scale.node].varies) &&
               (!is_block_scale(scale) || takes_block_scales(dot, side)) &&
               std::ranges::all_of(scale.dimensions, [&](int64_t i) { return contains(places, i); });
      };
      const int preferred = is_weight(1) ? 1 : (is_weight(0) ? 0 : free_side);
      scale.side = takes(preferred) ? preferred : 1 - preferred;
      if (!takes(scale.side)) return false;
      if (is_block_scale(scale)) free_side = 1 - scale.side;
    }
    return std::ranges::any_of(sums.scales, is_block_scale);
  }

  const ir::Graph& graph_;
  std::vector<NodeId> users_;
  std::vector<Traits> traits_;
};

class Joiner {
 public:
  Joiner(const ir::Graph& source, const std::vector<NodeId>& renamed, ir::Graph& target)
      : source_(source), renamed_(renamed), target_(target) {}

  NodeId join(const PartialSums& sums) {
    const ir::Node& total = source_[sums.total];
    const ir::Node& dot = source_[sums.dot];
    name_ = total.name;
    const std::vector<NodeId> operands{scaled_operand(sums, 0), scaled_operand(sums, 1)};
    ir::DotAttributes attributes = dot.get<ir::DotAttributes>();
    const Dims& summed = sums.summed;
    for (const auto& [batch, contracting] : {std::pair(&attributes.lhs_batch, &attributes.lhs_contracting),
                                             std::pair(&attributes.rhs_batch, &attributes.rhs_contracting)}) {
      *contracting = ir::concatenated(ir::pick(*batch, summed), *contracting);
      *batch = ir::pick(*batch, ir::other_dimensions(std::ssize(*batch), summed));
    }
    const NodeId joined = ir::add_inferred(target_, {Op::Dot, {DType::F32}, operands, attributes, dot.name});
    Dims order = sums.kept;
    for (int64_t& i : order) i -= std::ranges::lower_bound(summed, i) - summed.begin();
    order = ir::concatenated(order, ir::other_dimensions(std::ssize(target_[joined].type.shape), order));
    const NodeId arranged = add(Op::Transpose, {joined}, {}, ir::DimensionAttributes{order});
    return add(Op::Convert, {add(Op::Reshape, {arranged}, total.type)}, total.type);
  }

 private:
  NodeId add(Op op, std::vector<NodeId> operands, TensorType type = {}, ir::Attributes attributes = {}) {
    return ir::add_inferred(target_, {op, std::move(type), std::move(operands), std::move(attributes), name_});
  }

  NodeId scaled_operand(const PartialSums& sums, int side) {
    const ir::Node& dot = source_[sums.dot];
    const Dims places = places_in_matmul(source_, dot, side);
    NodeId operand = add(Op::Convert, {renamed_[dot.operands[side]]}, {DType::F32});
    for (const Scale& scale : sums.scales) {
      if (scale.side != side) continue;
      Dims own = scale.dimensions;
      for (int64_t& i : own) i = std::ranges::find(places, i) - places.begin();
      const TensorType type = target_[operand].type;
      NodeId factor = add(Op::Convert, {renamed_[scale.node]}, {DType::F32});
      factor = add(Op::Reshape, {factor}, {DType::F32, ir::pick(type.shape, own)});
      factor = add(Op::Broadcast, {factor}, type, ir::DimensionAttributes{own});
      operand = add(scale.is_inverse ? Op::Divide : Op::Multiply, {operand, factor});
    }
    return operand;
  }

  const ir::Graph& source_;
  const std::vector<NodeId>& renamed_;
  ir::Graph& target_;
  std::string name_;
};

}  // namespace

ir::Graph join_partial_sums(const ir::Graph& graph, std::span<const int> constants) {
  const Finder finder(graph, constants);
  std::map<NodeId, PartialSums> by_total;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (const auto sums = finder.follow(id)) by_total.emplace(sums->total, *sums);
  }
  return replace(graph, by_total, [&](const PartialSums& sums, const auto& renamed, ir::Graph& target) {
    return Joiner(graph, renamed, target).join(sums);
  });
}

}  // namespace fusemm::passes
