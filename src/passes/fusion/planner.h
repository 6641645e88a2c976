#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "passes/analysis/ranges.h"
#include "passes/fusion/options.h"
#include "passes/fusion/schedule.h"

namespace fusemm::passes {

/// Where an instruction's elements lie in memory.
struct Storage {
  plan::BufferId buffer = 0;
  DType dtype = DType::F32;
  View view;

  /// Empty if terms cannot express it.
  std::optional<plan::Access> access(const Index& index) const;
};

/// A promise to write an instruction to memory.
struct Write {
  NodeId node = 0;
  Storage storage;
  std::string note;
};

/// The writes that one step makes.
struct Task {
  bool is_prepare = false;
  /// Without a group the step is a plain map.
  int group = kNoGroup;
  std::vector<Write> writes;
};

/// What the parts of fusion share. Steps are made last to first: each one promises itself the values that it reads,
/// and those promises become the tasks of earlier steps. So nothing is computed or stored unless it is needed.
class Planner {
 public:
  Planner(const ir::Graph& program, const FuseOptions& settings, const FusionLimits& bounds);

  const ir::Graph& graph;
  const FuseOptions& options;
  const FusionLimits& limits;
  const std::vector<Traits> traits;
  const std::vector<Range> ranges;
  const Schedule schedule;

  /// The task of the last step that has yet to be made.
  std::optional<Task> next_task();
  /// Puts a step before all that were added so far.
  void add_step(plan::Step step, bool is_prepare, const std::set<NodeId>& computed);
  plan::Plan finish();

  /// Where the step being made finds an instruction. A constant one is prepared, whoever reads it.
  Storage read(NodeId node, bool is_prepare, const std::string& note);
  /// The same for an operand of a matmul. If it has yet to be computed, it is laid out for that matmul, as `dtype`.
  plan::Access read_operand(NodeId node, DType dtype, const Index& index, const Point& extent, const std::string& note);
  /// Whether a reader can use an access to a buffer with this alignment.
  using Suits = std::function<bool(const plan::Access&, int64_t alignment)>;
  /// A suitable place that an instruction has, or has been promised.
  std::optional<plan::Access> find(NodeId node, const Index& index, const Suits& suits);
  /// Promises it a new, dense one.
  Storage write_out(NodeId node, const std::string& note);
  /// Has `storage` hold an instruction before the step being made, which changes a part of it.
  void initialize(const Storage& storage, NodeId node, NodeId user);
  plan::BufferId add_buffer(bool is_prepare, int64_t bytes, std::string name);
  plan::BufferId add_literal(std::shared_ptr<const Tensor> tensor, std::string name);

  /// The instruction's placement as a run step or a prepare step sees it: prepare groups are over before a run starts.
  const Placement& placement(NodeId node, bool is_prepare) const;

 private:
  // Ordered as the steps run.
  struct Slot {
    bool is_run = true;
    int group = kNoGroup;
    bool is_after_group = false;
    NodeId node = 0;
    auto operator<=>(const Slot&) const = default;
  };

  bool can_write_at_home(NodeId node, bool is_prepare, const Storage& storage) const;
  void promise(Write write, bool is_prepare);
  std::vector<Storage> storages_of(NodeId node, DType dtype, bool is_prepare);
  Storage allocate(NodeId node, DType dtype, bool is_prepare, View view, int64_t elements, const std::string& note);
  bool has_earlier_host(const Slot& guest, const Slot& host) const;
  void add_guests(Task& task, const Slot& host);

  plan::Plan plan_;
  std::map<NodeId, Storage> given_;
  std::map<Slot, std::vector<Write>> pending_;
};

/// The distance between rows of `k` elements that keeps them aligned for vector loads.
int64_t padded_row(DType dtype, int64_t k);

}  // namespace fusemm::passes
