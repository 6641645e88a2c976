#include "passes/fusion/planner.h"

#include <algorithm>

#include "ir/layout.h"
#include "plan/footprint.h"
#include "support/text.h"

namespace fusemm::passes {
namespace {

using ir::Op;
using Role = plan::Buffer::Role;

// How many promises a step looks through for others that it could keep on the way.
constexpr int kGuestsConsidered = 32;

// The layout in which `index` walks through memory with these strides, if it visits each element once.
std::optional<View> arranged(int64_t elements, const Index& index, const Point& extent, const Point& strides) {
  std::vector<Digit> digits = index.digits();
  std::ranges::sort(digits, {}, &Digit::stride);
  View view;
  Point covered{1, 1, 1};
  int64_t inner = 1;
  for (const Digit& digit : digits) {
    if (digit.stride != inner) return std::nullopt;
    view.shape.insert(view.shape.begin(), digit.count());
    view.strides.insert(view.strides.begin(), digit.divisor * strides[digit.variable]);
    covered[digit.variable] *= digit.count();
    inner *= digit.count();
  }
  if (inner != elements || covered != extent) return std::nullopt;
  return view;
}

bool suits_matmul(const plan::Access& access) {
  const bool is_plain = std::ranges::all_of(plan::kAxes, [&](Axis axis) { return access.stride(axis).has_value(); });
  return is_plain && (bits_of(access.dtype) > 8 || access.stride(Column) == 0 || access.stride(Column) == 1);
}

}  // namespace

int64_t padded_row(DType dtype, int64_t k) {
  const int64_t bytes = ir::bytes_of(dtype, k);
  // Whole cache lines, but not for nibbles, whose point is their size: 2,880 of them would grow by 7%.
  return round_up(bytes, bytes >= 1024 && !ir::is_sub_byte(dtype) ? 128 : 16) * 8 / bits_of(dtype);
}

std::optional<plan::Access> Storage::access(const Index& index) const {
  const Index offset = view.offset(index);
  if (!offset.is_known()) return std::nullopt;
  return to_access(buffer, dtype, offset);
}

Planner::Planner(const ir::Graph& program, const FuseOptions& settings, const FusionLimits& bounds)
    : graph(program),
      options(settings),
      limits(bounds),
      traits(analyze(program, settings.constants)),
      ranges(find_ranges(program)),
      schedule(passes::schedule(program, traits, limits, settings.batch_invariant)) {
  const auto declare = [&](Role role, int index, NodeId id, const Layout& layout) {
    const ir::Node& node = graph[id];
    plan_.buffers.push_back({role, index, ir::span_bytes(node.type, layout), layout.alignment, node.name});
    return Storage{static_cast<int>(plan_.buffers.size()) - 1, node.type.dtype, {node.type.shape, layout.strides}};
  };
  for (const NodeId id : graph.parameters()) {
    const auto& [index, layout] = graph[id].get<ir::ParameterAttributes>();
    given_[id] = declare(Role::Parameter, index, id, layout);
  }
  for (int index = 0; const auto& [id, layout] : graph.results()) {
    const Storage storage = declare(Role::Result, index++, id, layout);
    if (graph[id].type.elements() > 0) promise({id, storage}, false);
  }
}

const Placement& Planner::placement(NodeId node, bool is_prepare) const {
  static const Placement kNowhere;
  return traits[node].varies != is_prepare ? schedule.placements[node] : kNowhere;
}

plan::BufferId Planner::add_buffer(bool is_prepare, int64_t bytes, std::string name) {
  plan_.buffers.push_back(
      {.role = is_prepare ? Role::Packed : Role::Temporary, .bytes = bytes, .name = std::move(name)});
  return static_cast<int>(plan_.buffers.size()) - 1;
}

plan::BufferId Planner::add_literal(std::shared_ptr<const Tensor> tensor, std::string name) {
  const plan::BufferId id =
      add_buffer(false, ir::bytes_of(tensor->type().dtype, tensor->type().elements()), std::move(name));
  plan_.buffers[id].role = Role::Literal;
  plan_.buffers[id].literal = std::move(tensor);
  return id;
}

bool Planner::can_write_at_home(NodeId node, bool is_prepare, const Storage& storage) const {
  const Placement& place = placement(node, is_prepare);
  const bool is_first = !pending_.contains({true, place.group, false, node});  // These two write to one place.
  if (graph[node].op == Op::Scatter) return is_first;
  if (ir::is_routing(graph[node].op) && !is_first) return false;
  return place.has_home() && storage.access(place.home);
}

void Planner::promise(Write write, bool is_prepare) {
  const NodeId node = traits[write.node].origin;
  const bool at_home = can_write_at_home(node, is_prepare, write.storage);
  pending_[{!is_prepare, placement(node, is_prepare).group, !at_home, node}].push_back(std::move(write));
}

std::vector<Storage> Planner::storages_of(NodeId node, DType dtype, bool is_prepare) {
  if (graph[node].op == Op::Constant && !given_.contains(node)) {
    const TensorType& type = graph[node].type;
    given_[node] = {add_literal(graph[node].get<ir::ConstantAttributes>().value, graph[node].name), type.dtype,
                    View::dense(type.shape)};
  }
  std::vector<Storage> storages;
  if (const auto given = given_.find(node); given != given_.end()) storages.push_back(given->second);
  for (const bool is_after_group : {false, true}) {
    const auto slot = pending_.find({!is_prepare, placement(node, is_prepare).group, is_after_group, node});
    if (slot == pending_.end()) continue;
    for (const Write& write : slot->second) storages.push_back(write.storage);
  }
  std::erase_if(storages, [&](const Storage& storage) { return storage.dtype != dtype; });
  return storages;
}

Storage Planner::allocate(NodeId id, DType dtype, bool is_prepare, View view, int64_t elements,
                          const std::string& note) {
  Storage storage{add_buffer(is_prepare, ir::bytes_of(dtype, elements), graph[id].name), dtype, std::move(view)};
  promise({id, storage, note}, is_prepare);
  return storage;
}

Storage Planner::read(NodeId node, bool is_prepare, const std::string& note) {
  is_prepare = is_prepare || traits[node].is_constant;
  const TensorType& type = graph[node].type;
  const std::vector<Storage> storages = storages_of(node, type.dtype, is_prepare);
  if (!storages.empty()) return storages.front();
  return allocate(node, type.dtype, is_prepare, View::dense(type.shape), type.elements(), note);
}

plan::Access Planner::read_operand(NodeId node, DType dtype, const Index& index, const Point& extent,
                                   const std::string& note) {
  const TensorType& type = graph[node].type;
  const bool is_prepare = traits[node].is_constant;
  std::optional<plan::Access> usable;
  for (const Storage& storage : storages_of(node, dtype, is_prepare)) {
    const auto access = storage.access(index);
    if (access && (given_.contains(node) || suits_matmul(*access))) return *access;
    if (!usable) usable = access;
  }
  const Point size = plan::restricted(extent, index.axes());
  const int64_t row = padded_row(dtype, size[Column]);
  if (auto view = arranged(type.elements(), index, size, {size[Row] * row, row, 1})) {
    const Storage storage{0, dtype, *view};
    const bool is_free = !placement(node, is_prepare).has_home() || can_write_at_home(node, is_prepare, storage);
    if (is_free && storage.access(index)) {
      return *allocate(node, dtype, is_prepare, *std::move(view), size[Batch] * size[Row] * row, note).access(index);
    }
  }
  if (usable) return *usable;
  return *allocate(node, dtype, is_prepare, View::dense(type.shape), type.elements(), note).access(index);
}

std::optional<plan::Access> Planner::find(NodeId node, const Index& index, const Suits& suits) {
  for (const Storage& storage : storages_of(node, graph[node].type.dtype, traits[node].is_constant)) {
    std::optional<plan::Access> access = storage.access(index);
    if (access && suits(*access, plan_.buffers[storage.buffer].alignment)) return access;
  }
  return std::nullopt;
}

Storage Planner::write_out(NodeId node, const std::string& note) {
  const TensorType& type = graph[node].type;
  return allocate(node, type.dtype, traits[node].is_constant, View::dense(type.shape), type.elements(), note);
}

void Planner::initialize(const Storage& storage, NodeId node, NodeId user) {
  const NodeId source = traits[node].origin;
  const std::vector<NodeId> users = ir::only_users(graph);
  NodeId reader = source;
  while (reader >= 0 && reader != user) reader = users[reader];
  plan::Buffer& buffer = plan_.buffers[storage.buffer];
  if (buffer.role == Role::Result && graph[source].op == Op::Parameter && traits[source].varies && reader == user) {
    const Storage& given = given_.at(source);
    if (given.view.shape == storage.view.shape && given.view.strides == storage.view.strides) {
      buffer.updates = plan_.buffers[given.buffer].index;
      return;
    }
  }
  const std::string note = format(
      "{} is copied for {}, which updates in place only a parameter that has no other use and is returned in its own "
      "layout.",
      graph[source].name, graph[user].name);
  promise({node, storage, note}, /*is_prepare=*/false);
}

// Whether one of the reductions between the guest's group and the host's computes it anyway.
bool Planner::has_earlier_host(const Slot& guest, const Slot& host) const {
  const auto computes_guest = [&](const FusionGroup& group) {
    const ir::Node& anchor = graph[group.anchor];
    return anchor.op == Op::Reduce &&
           find_source(graph, anchor.operands[0], [&](NodeId id) { return id == guest.node; }).has_value();
  };
  const int first = guest.group + 1;
  const int count = std::clamp(host.group - first, 0, kGuestsConsidered);
  return std::ranges::any_of(std::span(schedule.groups).subspan(first, count), computes_guest);
}

// A map also takes work that could run at any time and has as many elements as it has points, such as the residual
// sum that a norm starts from.
void Planner::add_guests(Task& task, const Slot& host) {
  if (task.is_prepare) return;  // A guest may be another weight's, and each is packed alone.
  const FusionGroup* group = task.group == kNoGroup ? nullptr : &schedule.groups[task.group];
  if (group != nullptr && has_own_kernel(graph[group->anchor].op)) return;
  const int64_t points = group ? group->extent[Row] * group->extent[Column] : graph[host.node].type.elements();
  const auto fits = [&](const Write& write) {
    if (group == nullptr) return ir::is_row_major(write.storage.view.shape, write.storage.view.strides);
    return write.storage.access(schedule.placements[group->anchor].source).has_value();
  };
  auto slot = pending_.end();
  for (int seen = 0; seen < kGuestsConsidered && slot != pending_.begin(); ++seen) {
    const auto& [guest, writes] = *--slot;
    if (guest.is_run != host.is_run || (group == nullptr && guest.group != host.group)) return;
    // Others read a shared or deep instruction from memory, so it must be written before this step.
    const bool is_free = guest.is_after_group && !traits[guest.node].is_shared && !traits[guest.node].is_deep &&
                         !placement(guest.node, task.is_prepare).has_home();
    if (!is_free || graph[guest.node].type.elements() != points || !std::ranges::all_of(writes, fits)) continue;
    if (has_earlier_host(guest, host)) continue;
    task.writes.insert(task.writes.end(), writes.begin(), writes.end());
    slot = pending_.erase(slot);
  }
}

std::optional<Task> Planner::next_task() {
  if (pending_.empty()) return std::nullopt;
  const Slot last = pending_.rbegin()->first;
  Task task{!last.is_run, last.is_after_group ? kNoGroup : last.group};
  if (last.is_after_group) {
    // The first write decides the step's rows and columns, which only a dense layout is sure to fit as well.
    std::vector<Write>& writes = pending_.rbegin()->second;
    const auto apart = std::stable_partition(writes.begin() + 1, writes.end(), [&](const Write& write) {
      const View& view = write.storage.view;
      return view.shape == writes[0].storage.view.shape || ir::is_row_major(view.shape, view.strides);
    });
    task.writes.assign(writes.begin(), apart);
    writes.erase(writes.begin(), apart);
    if (writes.empty()) pending_.erase(last);
  } else {
    const auto first = pending_.lower_bound({last.is_run, last.group});
    for (auto slot = first; slot != pending_.end(); ++slot) {
      task.writes.insert(task.writes.end(), slot->second.begin(), slot->second.end());
    }
    pending_.erase(first, pending_.end());
  }
  add_guests(task, last);
  return task;
}

void Planner::add_step(plan::Step step, bool is_prepare, const std::set<NodeId>& computed) {
  std::set<std::string_view> named;
  for (const NodeId id : computed) {
    if (graph[id].op == Op::Parameter || graph[id].op == Op::Constant) continue;
    if (named.insert(graph[id].name).second) step.fused.push_back(graph[id].name);
  }
  (is_prepare ? plan_.prepare : plan_.steps).push_back(std::move(step));
}

plan::Plan Planner::finish() {
  std::ranges::reverse(plan_.prepare);
  std::ranges::reverse(plan_.steps);
  return std::move(plan_);
}

}  // namespace fusemm::passes
