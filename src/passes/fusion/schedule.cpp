#include "passes/fusion/schedule.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <tuple>

#include "ir/attention.h"
#include "ir/layout.h"
#include "passes/fusion/pairs.h"
#include "plan/features.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

using ir::Op;

// Constants first. Then by the matmuls that lie before, so that a matmul comes after every reduction that could
// feed its epilogue.
std::vector<NodeId> visiting_order(const ir::Graph& graph, const std::vector<Traits>& traits) {
  std::vector<int> stage(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) stage[id] = std::max(stage[id], stage[operand]);
    if (has_own_kernel(graph[id].op)) ++stage[id];
  }
  std::vector<NodeId> order(graph.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](NodeId id) {
    return std::tuple(traits[id].varies, stage[id], !has_own_kernel(graph[id].op), id);
  });
  return order;
}

class Scheduler {
 public:
  Scheduler(const ir::Graph& graph, const std::vector<Traits>& traits, const FusionLimits& limits, bool batch_invariant)
      : graph_(graph),
        traits_(traits),
        limits_(limits),
        batch_invariant_(batch_invariant),
        partners_(find_partners(graph, traits, limits)),
        placements_(graph.size()) {}

  Schedule run() {
    for (const NodeId id : visiting_order(graph_, traits_)) {
      if (graph_[id].type.elements() > 0) place(id);
    }
    choose_materialized();
    return {std::move(groups_), std::move(placements_)};
  }

 private:
  int group_before(NodeId user, NodeId operand) const {
    return traits_[operand].varies == traits_[user].varies ? placements_[operand].group : kNoGroup;
  }
  bool is_matmul(int group) const { return graph_[groups_[group].anchor].op == Op::Dot; }
  bool is_attention(int group) const { return ir::is_attention(graph_[groups_[group].anchor].op); }
  ir::Grouped grouping_in(int group) const { return grouping_of(graph_[groups_[group].anchor]); }
  const FusionLimit& limit(int group) const { return limit_of(limits_, groups_[group].anchor); }
  bool is_in_hand(NodeId id) const {
    return placements_[id].has_home() && !traits_[id].is_deep &&
           (graph_[id].op == Op::Dot || ir::is_attention(graph_[id].op) || !has_own_kernel(graph_[id].op)) &&
           limit(placements_[id].group).why_bare.empty();
  }

  void place(NodeId id) {
    const ir::Node& node = graph_[id];
    Placement& placement = placements_[id];
    for (const NodeId operand : node.operands) placement.group = std::max(placement.group, group_before(id, operand));
    if (node.op == Op::Dot) {
      if (!join_partner(id)) start_matmul(id);
    } else if (ir::is_attention(node.op)) {
      place_attention(id);
    } else if (node.op == Op::Scatter) {
      placement = {add_group(id, {1, 1, node.type.elements()}, ""), Index::variable(Column, node.type.elements())};
    } else if (ir::is_routing(node.op)) {
      const int64_t columns = node.type.shape.back();
      const Point extent{1, node.type.elements() / columns, columns};
      placement = {add_group(id, extent, ""), frame_of(extent)[Row] * columns + frame_of(extent)[Column]};
    } else if (is_contraction(graph_, node)) {
      if (!join_producer(id)) start_reduction(id);
    } else if (placement.group != kNoGroup) {
      follow(id);
    }
  }

  int add_group(NodeId anchor, Point extent, std::string note) {
    groups_.push_back({anchor, extent, std::move(note)});
    return static_cast<int>(groups_.size()) - 1;
  }

  void start_matmul(NodeId id) {
    const auto size = [&](int side, Axis axis) {
      const Shape& shape = graph_[graph_[id].operands[side]].type.shape;
      return product_of(ir::pick(shape, operand_dimensions(graph_, graph_[id], side)[axis]));
    };
    const Point extent{size(1, Batch), size(0, Row), size(1, Row)};
    // Contiguous groups share their rows, so the batch is no part of an element's position.
    const auto [batch, row, column] = frame_of({size(0, Batch), extent[Row], extent[Column]});
    placements_[id] = {add_group(id, extent, ""), (batch * extent[Row] + row) * extent[Column] + column};
  }

  // A result and its log-sum-exp share a step.
  void place_attention(NodeId id) {
    const ir::Node& node = graph_[id];
    const Level level = node.op == Op::Attention ? Level::Point : Level::Row;
    auto [extent, home] = operand_space(node.type.shape, {{{0}, {1, 2}, level == Level::Point ? Dims{3} : Dims{}}});
    extent[Column] = ir::attention_sizes(graph_, node).v_size;
    std::vector<int>& unpaired = unpaired_attention_[node.operands];
    const auto partner = std::ranges::find_if(unpaired, [&](int group) {
      const ir::Node& anchor = graph_[groups_[group].anchor];
      return anchor.op != node.op && anchor.attributes == node.attributes;
    });
    if (partner == unpaired.end()) {
      placements_[id] = {unpaired.emplace_back(add_group(id, extent, "")), home, level};
    } else {
      placements_[id] = {*partner, home, level};
      groups_[*partner].partner = id;
      unpaired.erase(partner);
    }
  }

  bool join_partner(NodeId id) {
    const auto partner = partners_.find(id);
    if (partner == partners_.end()) return false;
    const Placement& first = placements_[partner->second.dot];
    if (!first.has_home() || first.group <= placements_[id].group) return false;
    groups_[first.group].partner = id;
    groups_[first.group].shared_side = partner->second.shared_side;
    placements_[id] = first;
    return true;
  }

  // Whether a reduce is better off in a map that can go on to use it than as a grid maximum.
  bool is_used_in_place(NodeId id) const {
    const ir::Node& node = graph_[id];
    return traits_[id].spreads_to == graph_[node.operands[0]].type.elements() &&
           !is_lopsided(node.type.elements(), reduced_count(graph_, node), batch_invariant_);
  }

  std::optional<Level> level_within(int index, NodeId id, const Index& kept, const Index& reduced) {
    const Level from = placements_[graph_[id].operands[0]].level;
    if (from == Level::Grid || !kept.is_known() || !reduced.is_known()) return std::nullopt;
    const bool is_aligned = (kept.axes() & reduced.axes()) == 0;
    if (is_attention(index)) {
      return fits_grid_maximum(graph_[id]) && take_blocks(index, id, kept) ? std::optional(Level::Block) : std::nullopt;
    }
    if (is_matmul(index)) {
      const bool is_wide = is_wide_maximum(graph_[id]);
      if (!is_wide && !fits_grid_maximum(graph_[id])) return std::nullopt;
      if (!is_wide && (!is_aligned || is_used_in_place(id)) && take_blocks(index, id, kept)) return Level::Block;
      if (grouping_in(index) != ir::Grouped::No) return std::nullopt;
      const bool keeps_blocks = from == Level::Block && (kept.axes() & bit(groups_[index].block_axis)) != 0;
      // The maximum of a lone row looks like that of a whole tensor.
      const bool is_whole = kept.is_constant() && !batch_invariant_;
      const bool fits = is_aligned && !keeps_blocks && (is_whole || !is_used_in_place(id));
      // A kernel gathers all its maxima in one type.
      if (!fits || has_wide_maxima_.try_emplace(index, is_wide).first->second != is_wide) return std::nullopt;
      return Level::Grid;
    }
    if (from == Level::Point && reduced.axes() == bit(Column)) {
      if (is_aligned) return Level::Row;
      if (take_blocks(index, id, kept)) return Level::Block;
    }
    return kept.is_constant() && fits_grid_maximum(graph_[id]) ? std::optional(Level::Grid) : std::nullopt;
  }

  bool can_reduce_blocks(int index, const Placement& operand, int64_t block) const {
    if (operand.level != Level::Point) return false;
    if (!is_matmul(index) && !is_attention(index))
      return std::has_single_bit<std::uint64_t>(block) && block <= plan::kLargestMapBlock;
    return block == plan::kEpilogueBlock && !operand.follows_block && limit(index).why_no_blocks.empty();
  }

  // A result that stays the same over as many points as it combines is the reduction of just those.
  bool take_blocks(int index, NodeId id, const Index& kept) {
    FusionGroup& group = groups_[index];
    const int64_t block = reduced_count(graph_, graph_[id]);
    if (!can_reduce_blocks(index, placements_[graph_[id].operands[0]], block)) return false;
    for (const Axis axis : {Column, Row}) {
      if (axis == Row && is_attention(index)) break;
      if (group.extent[axis] % block != 0 || kept.blocks()[axis] % block != 0) continue;
      if (group.block != 0 && (group.block != block || group.block_axis != axis)) return false;
      group.block = block;
      group.block_axis = axis;
      return true;
    }
    return false;
  }

  bool join_producer(NodeId id) {
    const ir::Node& node = graph_[id];
    const NodeId operand = node.operands[0];
    const int group = group_before(id, operand);
    if (group == kNoGroup || !is_in_hand(operand) || group_before(id, node.operands[1]) >= group) return false;
    const Shape& shape = graph_[operand].type.shape;
    Dims dimensions = node.get<ir::ReduceAttributes>().dimensions;
    std::ranges::sort(dimensions);
    const Index& source = placements_[operand].home;
    const Index kept = project(shape, ir::other_dimensions(std::ssize(shape), dimensions), source);
    const auto level = level_within(group, id, kept, project(shape, dimensions, source));
    if (!level) return false;
    placements_[id] = {group, kept, *level, source};
    placements_[id].follows_block = level == Level::Block;
    return true;
  }

  std::string why_apart(NodeId id) const {
    const int group = placements_[id].group;
    if (group == kNoGroup || !(is_matmul(group) || is_attention(group))) return "";
    const std::string& anchor = graph_[groups_[group].anchor].name;
    if (is_attention(group)) {
      return format("{} stays outside {}: attention's epilogue takes only maxima over blocks of 128 within a head.",
                    graph_[id].name, anchor);
    }
    if (!limit(group).why_no_blocks.empty() || !limit(group).why_bare.empty()) {
      return format("{} stays outside {}, whose step says why.", graph_[id].name, anchor);
    }
    if (grouping_in(group) != ir::Grouped::No) {
      return format("{} stays outside {}: a grouped matmul's epilogue takes only maxima over blocks of 128 columns.",
                    graph_[id].name, anchor);
    }
    if (is_used_in_place(id)) {
      return format("{} is applied to the elements that it reduces, so it waits for all of {}.", graph_[id].name,
                    anchor);
    }
    return format(
        "{} stays outside {}: an epilogue reduces only by maximum or minimum, over whole rows, whole "
        "columns or blocks of 128 columns.",
        graph_[id].name, anchor);
  }

  void start_reduction(NodeId id) {
    const ir::Node& node = graph_[id];
    const Shape& shape = graph_[node.operands[0]].type.shape;
    Dims reduced = node.get<ir::ReduceAttributes>().dimensions;
    std::ranges::sort(reduced);
    Dims rows = ir::other_dimensions(std::ssize(shape), reduced);
    // It may spread further than its operand, as one token's scale does to all that token's experts.
    const bool is_applied = traits_[id].spreads_to >= product_of(shape) && !is_lopsided(1, product_of(shape));
    const bool is_grid = node.type.elements() == 1 && fits_grid_maximum(node) && !is_applied;
    if (is_grid) {
      rows = ir::all_dimensions(std::ssize(shape));
      for (reduced.clear(); !rows.empty() && product_of(ir::pick(shape, reduced)) < kMinColumns; rows.pop_back()) {
        reduced.insert(reduced.begin(), rows.back());
      }
    }
    const Point extent{1, product_of(ir::pick(shape, rows)), product_of(ir::pick(shape, reduced))};
    const Frame frame = frame_of(extent);
    const Index source = embed(shape, rows, frame[Row]) + embed(shape, reduced, frame[Column]);
    // Reductions of one shape, such as a mean and a mean square, share a step. Those of constants do not, since each
    // weight is packed alone.
    int& group = siblings_.try_emplace({traits_[id].varies ? -1 : id, extent, source}, kNoGroup).first->second;
    if (group <= placements_[id].group) group = add_group(id, extent, why_apart(id));
    placements_[id] = {group, is_grid ? Index() : frame[Row], is_grid ? Level::Grid : Level::Row, source};
  }

  Index home_of_broadcast(const ir::Node& node, const Placement& operand, Level& level) const {
    const Dims& old = node.dimensions();
    const Dims added = ir::other_dimensions(std::ssize(node.type.shape), old);
    const int64_t copies = product_of(ir::pick(node.type.shape, added));
    const Index first = embed(node.type.shape, old, operand.home);
    if (copies == 1) return first;
    const FusionGroup& group = groups_[operand.group];
    const bool fills =
        (level == Level::Row && copies == group.extent[Column]) || (level == Level::Block && copies == group.block);
    if (!fills) return Index::unknown();
    const Axis axis = level == Level::Block ? group.block_axis : Column;
    level = Level::Point;
    return first + embed(node.type.shape, added, divide(frame_of(group.extent)[axis], copies).remainder);
  }

  Index home_after(NodeId id, const Placement& operand, Level& level) const {
    const ir::Node& node = graph_[id];
    if (ir::is_pointwise(node.op)) return operand.home;
    switch (node.op) {
      case Op::Reshape:
      case Op::Reverse: return source_of(graph_, id, operand.home);
      case Op::Transpose: return project(graph_[node.operands[0]].type.shape, node.dimensions(), operand.home);
      case Op::Broadcast: return home_of_broadcast(node, operand, level);
      default: return Index::unknown();
    }
  }

  // Whether the instruction can have a value in rows that its group's step does not write.
  bool fills_masked_rows(NodeId id) const {
    const int group = placements_[id].group;
    if (graph_[id].op != Op::Select || grouping_in(group) != ir::Grouped::Masked) return false;
    const auto is_inside = [&](int which) { return group_before(id, graph_[id].operands[which]) == group; };
    return !is_inside(0) && !(is_inside(1) && is_inside(2));
  }

  void follow(NodeId id) {
    Placement& placement = placements_[id];
    placement.obstacle = id;
    if (fills_masked_rows(id)) return;
    const Placement* first = nullptr;
    for (const NodeId operand : graph_[id].operands) {
      if (group_before(id, operand) != placement.group) continue;
      const Placement& next = placements_[operand];
      if (!is_in_hand(operand)) {
        placement.obstacle = next.has_home() ? operand : next.obstacle;
        return;
      }
      if (first != nullptr && (first->home != next.home || first->level != next.level)) return;
      first = &next;
      placement.follows_block = placement.follows_block || next.follows_block;
    }
    placement.level = first->level;
    placement.home = home_after(id, *first, placement.level);
  }

  bool is_transparent(const ir::Node& node) const { return is_view(node.op) || is_exact_conversion(graph_, node); }

  // What leaves its group for a result or for a use in a later step.
  std::vector<bool> find_escapes() const {
    std::vector<bool> escapes(graph_.size());
    for (const ir::Result& result : graph_.results()) escapes[traits_[result.node].origin] = true;
    std::vector<bool> needed(graph_.size());
    for (NodeId id = graph_.size(); id-- > 0;) {
      const Placement& user = placements_[id];
      const bool passes_on = needed[id] && !escapes[id] && is_transparent(graph_[id]);
      escapes[id] = escapes[id] || (needed[id] && !passes_on);
      for (const NodeId operand : graph_[id].operands) {
        if (passes_on || !user.has_home() || user.group != placements_[operand].group) needed[operand] = true;
      }
    }
    return escapes;
  }

  // Hands over x alone, rather than x and |x|, to a step that divides by the largest |x|.
  void choose_materialized() {
    std::vector<bool> is_available = find_escapes();
    std::vector<bool> is_result(graph_.size());
    for (const ir::Result& result : graph_.results()) is_result[traits_[result.node].origin] = true;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      Placement& placement = placements_[id];
      if (!placement.has_home()) continue;
      const ir::Node& node = graph_[id];
      const bool follows = !is_contraction(graph_, node) && std::ranges::all_of(node.operands, [&](NodeId operand) {
        return traits_[operand].is_broadcast ||
               (placements_[operand].group == placement.group && is_available[operand]);
      });
      placement.is_materialized = is_result[id] || !(follows || is_transparent(node));
      is_available[id] = is_available[id] || follows;
    }
  }

  const ir::Graph& graph_;
  const std::vector<Traits>& traits_;
  const FusionLimits& limits_;
  bool batch_invariant_;
  const std::map<NodeId, Partner> partners_;
  std::vector<Placement> placements_;
  std::vector<FusionGroup> groups_;
  std::map<std::tuple<NodeId, Point, Index>, int> siblings_;
  std::map<int, bool> has_wide_maxima_;                                 // By the groups that have grid maxima.
  std::map<std::vector<NodeId>, std::vector<int>> unpaired_attention_;  // Groups, by their operands.
};

}  // namespace

Schedule schedule(const ir::Graph& graph, const std::vector<Traits>& traits, const FusionLimits& limits,
                  bool batch_invariant) {
  return Scheduler(graph, traits, limits, batch_invariant).run();
}

}  // namespace fusemm::passes
