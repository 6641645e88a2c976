#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"

namespace fusemm::compiler {

/// A step cut loose from its plan: its buffers are numbered from 0 in the order of use, and it has no names.
/// So identical layers have identical tasks, and share one choice and one launcher.
struct Task {
  plan::Step step;
  std::vector<plan::Buffer> buffers;

  const plan::Matmul* matmul() const { return std::get_if<plan::Matmul>(&step.work); }
  const plan::Attention* attention() const { return std::get_if<plan::Attention>(&step.work); }
  const plan::Route* route() const { return std::get_if<plan::Route>(&step.work); }
  bool has_expression() const { return route() == nullptr; }
  /// The epilogue, or the map's body.
  const plan::Expression& expression() const;
  /// The results that tuning checks. Scattered rows are left out, since random indices repeat and would race.
  std::vector<plan::Access> outputs() const;
  plan::Point extent() const;
  int64_t k() const;
  std::string kind() const;

  /// Bytes that are equal exactly when two tasks are. Never stored.
  std::string identity() const;
};

/// Also gives the plan's id for each of the task's buffers.
Task isolate(const plan::Step& step, const plan::Plan& plan, std::vector<plan::BufferId>& ids);

}  // namespace fusemm::compiler
