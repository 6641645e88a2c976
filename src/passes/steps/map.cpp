#include <algorithm>

#include "ir/layout.h"
#include "passes/steps/lowering.h"
#include "passes/steps/steps.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

using ir::Op;

struct Draft {
  plan::Map map;
  std::set<NodeId> computed;
};

// Roughly the work that a point spends on addresses.
int awkwardness(const plan::Map& map) {
  int cost = map.columns < kMinColumns && map.rows > 1 ? 1 : 0;
  const auto count = [&](const plan::Access& access) {
    for (const plan::Term& term : access.terms) {
      if (term.divisor != 1 || term.modulus != 0) cost += term.axis == Column ? 2 : 1;
    }
  };
  for (const plan::Value& value : map.body.values) {
    count(value.access);
    const bool divides = value.op == Op::Divide || value.op == Op::Remainder;
    if (value.kind == plan::Value::Kind::Pointwise && value.dtype == DType::S64 && divides) cost += 2;
  }
  for (const plan::Store& store : map.body.stores) count(store.access);
  return cost;
}

// Walks the first write's memory in order, and tries each of its dimensions as the start of a row.
Draft plain_map(Planner& planner, const Task& task) {
  const View& view = task.writes[0].storage.view;
  Dims order = ir::all_dimensions(std::ssize(view.shape));
  std::erase_if(order, [&](int64_t i) { return view.shape[i] == 1; });
  std::ranges::sort(order, std::greater<>(), [&](int64_t i) { return view.strides[i]; });
  std::optional<Draft> best;
  for (int64_t cut = std::max<int64_t>(std::ssize(order) - 1, 0); cut >= 0; --cut) {
    const int64_t rows = product_of(ir::pick(view.shape, Dims(order.begin(), order.begin() + cut)));
    const int64_t columns = product_of(view.shape) / rows;
    const Frame frame = frame_of({1, rows, columns});
    const Index index = embed(view.shape, order, frame[Row] * columns + frame[Column]);
    Lowering lowering(planner, task.is_prepare);
    for (const Write& write : task.writes) lowering.store(write, index);
    Draft draft{{rows, columns, lowering.builder.finish()}, std::move(lowering.computed)};
    if (!best || awkwardness(draft.map) < awkwardness(best->map)) best = std::move(draft);
    if (awkwardness(best->map) == 0) break;
  }
  return *std::move(best);
}

Draft reducing_map(Planner& planner, const Task& task) {
  const FusionGroup& group = planner.schedule.groups[task.group];
  Lowering lowering(planner, task.is_prepare, task.group);
  lowering.frame = frame_of(group.extent);
  for (const Write& write : task.writes) {
    if (planner.placement(planner.traits[write.node].origin, task.is_prepare).has_home()) {
      lowering.store_at_home(write);
    } else {
      lowering.store(write, planner.schedule.placements[group.anchor].source);
    }
  }
  return {{group.extent[Row], group.extent[Column], lowering.builder.finish()}, std::move(lowering.computed)};
}

std::string why_apart(const Planner& planner, const Task& task) {
  const NodeId node = planner.traits[task.writes[0].node].origin;
  const std::string& name = planner.graph[node].name;
  const Placement& placement = planner.placement(node, task.is_prepare);
  if (task.is_prepare) return format("{} depends only on constants.", name);
  if (planner.graph[node].op == Op::Parameter) return format("{} is copied.", name);
  if (placement.group == kNoGroup) return "";
  const std::string& anchor = planner.graph[planner.schedule.groups[placement.group].anchor].name;
  if (placement.has_home())
    return format("{} is copied: its layout does not line up with the step of {}.", name, anchor);
  const Op cause = planner.graph[placement.obstacle].op;
  if (planner.traits[placement.obstacle].is_deep || cause == Op::Scatter || ir::is_routing(cause)) return "";
  if (const FusionLimit& limit = limit_of(planner.limits, planner.schedule.groups[placement.group].anchor);
      !limit.why_single.empty()) {
    return format("{} stays outside {}, whose step says why.", name, anchor);
  }
  const ir::Node& obstacle = planner.graph[placement.obstacle];
  std::string_view reason = "it does not take each element exactly once";
  if (ir::is_pointwise(obstacle.op)) reason = "it combines elements from different places";
  if (obstacle.op == Op::Select &&
      grouping_of(planner.graph[planner.schedule.groups[placement.group].anchor]) == ir::Grouped::Masked) {
    reason = "it has values for the masked rows too";
  }
  if (obstacle.op == Op::Transpose || obstacle.op == Op::Reverse) reason = "it cuts across rows";
  if (obstacle.op == Op::Broadcast) reason = "it spreads a value that is known only when that step is over";
  return format("{} stays outside the step of {}: {}.", obstacle.name, anchor, reason);
}

std::vector<std::string> notes_of(const Task& task) {
  std::vector<std::string> notes;
  for (const Write& write : task.writes) {
    if (!write.note.empty() && std::ranges::find(notes, write.note) == notes.end()) notes.push_back(write.note);
  }
  return notes;
}

}  // namespace

void add_map(Planner& planner, const Task& task) {
  const bool is_plain = task.group == kNoGroup;
  Draft draft = is_plain ? plain_map(planner, task) : reducing_map(planner, task);
  plan::Step step{.work = std::move(draft.map), .notes = notes_of(task)};
  std::string note = is_plain ? why_apart(planner, task) : planner.schedule.groups[task.group].note;
  if (!note.empty()) step.notes.insert(step.notes.begin(), std::move(note));
  planner.add_step(std::move(step), task.is_prepare, draft.computed);
}

}  // namespace fusemm::passes
