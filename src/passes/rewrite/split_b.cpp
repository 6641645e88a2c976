#include "passes/rewrite/split_b.h"

// A tensor's halves are the even and the odd runs of its elements, in row-major order. With runs of half a row they are
// its left and its right; with runs of 1, its alternate columns.

#include <algorithm>

#include "ir/graph.h"
#include "ir/layout.h"
#include "passes/fusion/pairs.h"
#include "passes/steps/dequantization.h"

namespace fusemm::passes {
namespace {

using ir::Op;
using Halves = std::array<NodeId, 2>;

// Halves as alternate runs along one dimension.
struct Cut {
  int64_t dimension = 0;
  int64_t run = 1;

  int64_t elements_in_run(const Shape& shape) const { return run * ir::row_major_strides(shape)[dimension]; }
  Shape halved(Shape shape) const {
    shape[dimension] /= 2;
    return shape;
  }
};

std::optional<Cut> cut_of(const Shape& shape, int64_t run) {
  const Dims strides = ir::row_major_strides(shape);
  for (int64_t i = 0; i < std::ssize(shape); ++i) {
    if (run % strides[i] == 0 && shape[i] % (2 * run / strides[i]) == 0) return Cut{i, run / strides[i]};
  }
  return std::nullopt;
}

// The element of the whole that is at `index` in a half.
Index in_whole(const Index& index, int64_t run, int half) {
  const auto [pair, within] = divide(index, run);
  return pair * (2 * run) + within + half * run;
}

struct Window {
  int64_t run = 0;
  int half = 0;
};

// Which half of its operand an instruction is, if it is one.
std::optional<Window> window_of(const ir::Graph& graph, NodeId id) {
  const ir::Node& node = graph[id];
  const int64_t count = node.type.elements();
  if (node.op != Op::Slice || count == 0 || 2 * count != graph[node.operands[0]].type.elements()) return std::nullopt;
  const Index each = Index::variable(Column, count);
  const Index source = source_of(graph, id, each);
  if (!source.is_known()) return std::nullopt;
  const bool starts_with_run = !source.digits().empty() && source.digits()[0].stride == 1;
  const Window window{starts_with_run ? source.digits()[0].count() : 1, source.base() == 0 ? 0 : 1};
  return source == in_whole(each, window.run, window.half) ? std::optional(window) : std::nullopt;
}

class Splitter {
 public:
  Splitter(const ir::Graph& source, const FuseOptions& options, const FusionLimits& limits)
      : source_(source), options_(options), limits_(limits), whole_(source.size()) {}

  SplitGraph run() {
    const std::vector<Demand> demands = find_demands();
    graph_.name = source_.name;
    for (NodeId id = 0; id < source_.size(); ++id) {
      const ir::Node& node = source_[id];
      name_ = node.name;
      const bool follows_halves = std::ranges::any_of(node.operands, [&](NodeId x) { return halves_.contains(x); });
      if (node.op == Op::Dot && demands[id].is_for_both() && split_matmul(id, *demands[id].cut)) continue;
      if (!follows_halves) {
        copy(id);
      } else if (node.op == Op::Slice) {
        whole_[id] = reshaped(halves_.at(node.operands[0]).at(window_of(source_, id).value().half), node.type.shape);
      } else {
        halve(id, demands[id].cut.value());
      }
    }
    for (const ir::Result& result : source_.results()) graph_.add_result(whole_[result.node], result.layout);
    return {std::move(graph_), std::move(origins_)};
  }

 private:
  // What an instruction's users need of it.
  struct Demand {
    static constexpr int64_t kWhole = -1;
    int64_t run = 0;      // Of the halves that they all take.
    unsigned halves = 0;  // One bit for each.
    std::optional<Cut> cut;

    bool is_for_both() const { return cut && halves == 0b11; }
    void add(int64_t other_run, unsigned other_halves) {
      run = run == 0 || run == other_run ? other_run : kWhole;
      halves |= other_halves;
    }
  };

  std::vector<Demand> find_demands() const {
    std::vector<Demand> demands(source_.size());
    for (const ir::Result& result : source_.results()) demands[result.node].run = Demand::kWhole;
    for (NodeId id = source_.size(); id-- > 0;) {
      const ir::Node& node = source_[id];
      Demand& demand = demands[id];
      if (demand.run > 0) demand.cut = cut_of(node.type.shape, demand.run);
      for (const NodeId operand : node.operands) {
        if (const auto window = window_of(source_, id)) {
          demands[operand].add(window->run, 1U << window->half);
        } else if (!demand.cut || !keeps_elements(node.op)) {
          demands[operand].run = Demand::kWhole;
        } else if (node.op == Op::Transpose) {
          demands[operand].add(before_transpose(node, *demand.cut).elements_in_run(source_[operand].type.shape),
                               demand.halves);
        } else {
          demands[operand].add(demand.run, demand.halves);
        }
      }
    }
    return demands;
  }

  static Cut before_transpose(const ir::Node& transpose, const Cut& cut) {
    return {transpose.dimensions()[cut.dimension], cut.run};
  }

  ir::Node renamed(NodeId id) const {
    ir::Node node = source_[id];
    for (NodeId& operand : node.operands) operand = whole_[operand];
    return node;
  }

  void copy(NodeId id) {
    whole_[id] = graph_.add(renamed(id));
    if (source_[id].op == Op::Dot) origins_[whole_[id]] = id;
  }

  NodeId reshaped(NodeId x, Shape shape) {
    if (graph_[x].type.shape == shape) return x;
    return ir::add_inferred(graph_, {Op::Reshape, {.shape = std::move(shape)}, {x}, {}, name_});
  }

  NodeId half_of(NodeId id, const Cut& cut, int half) {
    if (const auto found = halves_.find(id); found != halves_.end()) return found->second.at(half);
    const Shape& shape = source_[id].type.shape;
    Shape runs = shape;
    runs[cut.dimension] = 2 * cut.run;
    runs.insert(runs.begin() + cut.dimension, shape[cut.dimension] / (2 * cut.run));
    ir::SliceAttributes window{Dims(runs.size(), 0), runs, Dims(runs.size(), 1)};
    window.start[cut.dimension + 1] = half * cut.run;
    window.limit[cut.dimension + 1] = (half + 1) * cut.run;
    const NodeId part = ir::add_inferred(graph_, {Op::Slice, {}, {reshaped(whole_[id], runs)}, window, name_});
    return reshaped(part, cut.halved(shape));
  }

  // The operand of a reshape or a transpose has been halved already, and all others have the instruction's shape.
  void halve(NodeId id, const Cut& cut) {
    for (const int half : {0, 1}) {
      ir::Node node = source_[id];
      for (NodeId& operand : node.operands) operand = half_of(operand, cut, half);
      node.type.shape = cut.halved(node.type.shape);
      halves_[id].at(half) = graph_.add(std::move(node));
    }
  }

  bool split_matmul(NodeId id, const Cut& cut) {
    if (limit_of(limits_, id).is_whole) return false;
    const ir::Node& dot = source_[id];
    int64_t free = cut.dimension - std::ssize(operand_dimensions(source_, dot, 0)[Batch]);
    for (int side = 0; side < 2 && free >= 0; ++side) {
      const Dims rows = operand_dimensions(source_, dot, side)[Row];
      if (free >= std::ssize(rows)) {
        free -= std::ssize(rows);
        continue;
      }
      const Cut own{rows[free], cut.run};
      const bool cuts_groups = side == 0 && grouping_of(dot) != ir::Grouped::No;
      if (cuts_groups || !reads_as_well(dot, side, own)) return false;
      for (const int half : {0, 1}) {
        ir::Node node = renamed(id);
        node.operands[side] = half_of(dot.operands[side], own, half);
        node.type.shape = cut.halved(node.type.shape);
        origins_[halves_[id].at(half) = graph_.add(std::move(node))] = id;
      }
      return true;
    }
    return false;
  }

  // Whether each half of an operand has the codes and scales that the whole has. A cut through a block spoils that.
  bool reads_as_well(const ir::Node& dot, int side, const Cut& cut) {
    const NodeId operand = dot.operands[side];
    const Shape& shape = source_[operand].type.shape;
    if (product_of(shape) == 0) return false;
    if (!planner_) planner_.emplace(source_, options_, limits_);
    const auto data_of = [&](const Shape& part, const auto& locate) {
      const auto dimensions = operand_dimensions(source_, dot, side);
      const auto [extent, index] = operand_space(part, dimensions);
      Walker walker(*planner_);
      const Index& place = locate(index);
      if (!place.is_known()) return kMinusOne;
      const Dequantization parts = take_apart(walker, {operand, place}, extent);
      return parts.fields ? parts.fields->word.node : parts.data.node;
    };
    const NodeId whole = data_of(shape, std::identity());
    return std::ranges::all_of(std::array{0, 1}, [&](int half) {
      return whole ==
             data_of(cut.halved(shape), [&](const Index& i) { return in_whole(i, cut.elements_in_run(shape), half); });
    });
  }

  const ir::Graph& source_;
  const FuseOptions& options_;
  const FusionLimits& limits_;
  std::optional<Planner> planner_;  // Of the source, made only if it is needed.
  ir::Graph graph_;
  std::string name_;
  std::vector<NodeId> whole_;
  std::map<NodeId, Halves> halves_;
  std::map<NodeId, NodeId> origins_;
};

}  // namespace

SplitGraph split_paired_b(const ir::Graph& graph, const FuseOptions& options, const FusionLimits& limits) {
  return Splitter(graph, options, limits).run();
}

}  // namespace fusemm::passes
