#include "compiler/tuning/tuner.h"

#include <set>

#include "compiler/kernels.h"
#include "compiler/tuning/workbench.h"
#include "cuda/device.h"
#include "cuda/timing.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm {
namespace compiler {
namespace {

class Tuner {
 public:
  Tuner(Lowering lowering, Timer timer, ProgressCallback progress)
      : lowering_(std::move(lowering)),
        timer_(std::move(timer)),
        progress_(std::move(progress)),
        workbench_(lowering_),
        launchers_(lowering_.jobs.size()) {
    std::set<RecordKey> keys;
    for (const Call& call : lowering_.steps) {
      if (keys.insert(key_of(call)).second) tuned_.insert(&call);
    }
    report_.card = lowering_.platform.target.gpu;
  }

  /// Walks the plan, and runs an autotuner at the first step of each record's key.
  TuningReport run() {
    compile_kernels();
    for (const Call& call : lowering_.prepare) advance(call);
    for (const Call& call : lowering_.steps) {
      if (tuned_.contains(&call) && !autotune(call)) break;
      if (report_.steps.size() == tuned_.size()) break;
      advance(call);
    }
    report_.warnings = lowering_.warnings;
    return report_;
  }

  const Records& winners() const { return winners_; }

 private:
  RecordKey key_of(const Call& call) const {
    return record_key(lowering_.jobs[call.job].task, lowering_.platform.target);
  }

  void compile_kernels() const {
    KernelBatch batch;
    for (const Call& call : lowering_.prepare) batch.add(lowering_.jobs[call.job].choice.best().candidate);
    for (const Call* call : tuned_) {
      for (const Contender& contender : lowering_.jobs[call->job].choice.contenders()) batch.add(contender.candidate);
    }
    std::move(batch).compile(lowering_.platform.target, progress_);
  }

  void advance(const Call& call) {
    Job& job = lowering_.jobs[call.job];
    plan::Launcher& launcher = launchers_[call.job];
    if (!launcher) {
      if (const auto winner = winners_.find(key_of(call)); winner != winners_.end()) job.choice.prefer(winner->second);
      launcher = load_best(job, lowering_);
    }
    workbench_.run(call, job.choice.best().candidate, launcher);
  }

  bool autotune(const Call& call) {
    const Job& job = lowering_.jobs[call.job];
    const std::string activity = format("timing step {} of {}", report_.steps.size() + 1, tuned_.size());
    Autotuner autotuner(job, lowering_.platform, workbench_.buffers_of(call), timer_);
    const TuningReport::Step& step = report_.steps.emplace_back(autotuner.run([&](int64_t done, int64_t total) {
      if (progress_) progress_({activity, done, total});
    }));
    if (!step.winner) {
      lowering_.warnings.push_back(format("every candidate for {} failed, so tuning stopped there", job.description));
      return false;
    }
    if (autotuner.had_blank_output()) {
      lowering_.warnings.push_back(
          format("a result of {} was all zeros or NaN on random data, which makes a weak check", job.description));
    }
    const TuningReport::Candidate& winner = step.candidates[*step.winner];
    winners_[key_of(call)] = {winner.backend, winner.kernel, winner.us};
    return true;
  }

  Lowering lowering_;
  Timer timer_;
  ProgressCallback progress_;
  Workbench workbench_;
  std::vector<plan::Launcher> launchers_;  // By job.
  std::set<const Call*> tuned_;
  Records winners_;
  TuningReport report_;
};

}  // namespace

TuningReport tune_on(Platform platform, const Timer& timer, const ir::Graph& graph, Options options,
                     const TuneOptions& tune_options) {
  options.use_tuning_records = false;
  Tuner tuner(lower(graph, options, std::move(platform)), timer, tune_options.progress);
  TuningReport report = tuner.run();

  // The best of a forced few would displace the best of all.
  const bool is_forced = !options.backend.empty() || !options.kernel.empty() || options.batch_invariant;
  if (!tune_options.record || is_forced || tuner.winners().empty()) return report;
  try {
    add_records(tuning_file(), tuner.winners());
    report.file = tuning_file();
  } catch (const Error& error) {
    report.warnings.push_back(format("nothing was recorded: {}", error.what()));
  }
  return report;
}

}  // namespace compiler

TuningReport tune(const Graph& graph, const Options& options, const TuneOptions& tune_options) {
  compiler::Platform platform = compiler::platform_to_run_on(options);
  if (platform.target.is_cpu()) {
    fail("tuning needs a GPU: {}", cuda::unavailable_reason().value_or("the options ask for the CPU"));
  }
  if (cuda::is_capturing(tune_options.stream)) fail("cannot tune while the stream is being captured");
  return compiler::tune_on(std::move(platform), cuda::time_launches, ir_of(graph), options, tune_options);
}

TuningReport tune(const Graph& graph, const Options& options, const ProgressCallback& progress) {
  return tune(graph, options, TuneOptions{.progress = progress});
}

}  // namespace fusemm
