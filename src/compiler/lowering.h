#pragma once

#include <string>
#include <vector>

#include "compiler/choice.h"
#include "compiler/platform.h"
#include "compiler/task.h"
#include "fusemm/options.h"
#include "ir/graph.h"

namespace fusemm::compiler {

/// A distinct task, and the ways to run it.
struct Job {
  Task task;
  Choice choice;
  std::string description;  ///< Of the first step that calls it, for messages.
};

/// A step of the plan, as a job applied to buffers.
struct Call {
  int job = 0;
  std::vector<plan::BufferId> buffers;  ///< The plan's id for each of the task's.
};

/// All that is decided about a graph before anything is compiled.
struct Lowering {
  Platform platform;
  ir::Graph graph;  ///< Simplified.
  plan::Plan plan;
  std::vector<Job> jobs;
  std::vector<Call> prepare;  ///< One for each of the plan's.
  std::vector<Call> steps;
  std::vector<std::string> warnings;
  std::vector<std::vector<int>> weights;  ///< The parameters of each.
};

/// Simplifies, fuses, and collects the back ends' offers. Throws if a step has no taker.
Lowering lower(const ir::Graph& graph, Options options, Platform platform);

/// The same for the run steps of a plan that comes from no graph.
Lowering lower(plan::Plan plan, Platform platform);

/// Throws, with every back end's reason, if nothing is left that can run the job.
void require_contender(const Job& job, const Platform& platform);

}  // namespace fusemm::compiler
