#pragma once

#include <functional>
#include <vector>

#include "compiler/lowering.h"
#include "compiler/memory.h"
#include "compiler/tuning/output_check.h"
#include "fusemm/tune.h"

namespace fusemm::compiler {

/// As cuda::time_launches.
using Timer = std::function<double(const std::function<void(int, void*)>& enqueue, int launches, int repeats)>;

/// Finds the fastest of one job's contenders that gives the right result.
class Autotuner {
 public:
  /// `buffers` hold the task's inputs. Nothing in them changes.
  Autotuner(const Job& job, const Platform& platform, std::vector<Memory> buffers, Timer timer);

  /// Calls `progress(done, total)` as it goes.
  TuningReport::Step run(const std::function<void(int64_t, int64_t)>& progress);

  /// Whether some output was all zeros or NaN, which checks nothing.
  bool had_blank_output() const { return had_blank_output_; }

 private:
  void copy_weights();
  bool find_expected_outputs();
  std::vector<int> trust_order() const;
  std::vector<int> finalists() const;

  /// Does nothing for a contender that has failed. Returns whether it still has not.
  bool attempt(int index, const std::function<void()>& action);
  void launch(int index, int copy, void* stream) const;
  void run_on_poison(int index);
  void check(int index);
  void time(int index, int least_launches, int repeats);

  const Job& job_;
  const std::vector<Contender>& contenders_;
  Device device_;
  Timer timer_;
  TuningReport::Step report_;
  bool had_blank_output_ = false;

  std::vector<plan::Launcher> launchers_;
  std::vector<Memory> buffers_;  // With the actual outputs of `outputs_` in place of the task's own.
  std::vector<OutputCheck> outputs_;
  std::vector<Memory> weight_copies_;
  std::vector<std::vector<void*>> pointers_;  // For each copy of the weights, the task's buffers.
  Memory scratch_;
  Memory state_;
};

}  // namespace fusemm::compiler
