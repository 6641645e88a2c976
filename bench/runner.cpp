#include "bench/runner.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <future>
#include <map>
#include <set>

#include "bench/sample.h"
#include "bench/timing.h"
#include "eval/check.h"
#include "fusemm/evaluate.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm::bench {
namespace {

constexpr double kAmaxTolerance = 2e-2;
constexpr std::size_t kMostPendingChecks = 16;
constexpr std::string_view kCostModelsChoice = "auto";

std::vector<std::string> backends_to_time(const Options& options) {
  if (!options.backend.empty()) return {options.backend};
  if (options.device == Device::Cpu) return {"cpu"};
  if (options.batch_invariant) return {"native"};
  if (options.cudnn_fusion_level == 2) return {"native", "cublaslt", "cudnn"};  // Its plans take seconds to build.
  return {"native", "cublaslt"};
}

Options forcing(const std::string& backend, Options options) {
  options.backend = backend == kCostModelsChoice ? "" : backend;
  options.use_tuning_records = false;
  return options;
}

std::optional<std::string> refusal_of(const Graph& graph, const Options& options) {
  try {
    const std::vector<Explanation::Step> steps = explain(graph, options).steps;
    if (options.backend.empty() || std::ranges::count(steps, options.backend, &Explanation::Step::backend) > 0)
      return std::nullopt;
    return "no step would use it";
  } catch (const Error& error) {
    return error.what();
  }
}

struct Measured {
  Result result;
  std::vector<BufferSpec> specs;
  std::vector<Buffer> outputs;
};

using InputSource = std::function<InputCopies(const Program&)>;

/// Times one job on every back end, and reports those that decline or fail.
class Stopwatch {
 public:
  explicit Stopwatch(const Listener& listener) : listener_(listener) {}

  std::vector<Measured> measure(const Job& job, const InputSource& inputs, WeightRotation& weights) {
    std::vector<Measured> all;
    std::vector<std::string> refusals;
    const std::vector<std::string> backends = backends_to_time(job.options);
    for (const std::string& backend : backends) {
      const Options options = forcing(backend, job.options);
      Result result{.family = job.family, .name = job.name, .backend = backend};
      std::optional<std::string> refusal = refusal_of(job.graph, options);
      std::optional<Program> program;
      try {
        if (!refusal) program = compile(job.graph, options);
        if (program) all.push_back(time(*program, inputs, weights, result));
      } catch (const Error& error) {
        // A vendor's library gives its last word only when it is loaded.
        if (!program && backend != "native") refusal = error.what();
        if (!refusal) report_failure(result, error.what(), options.device);
      }
      if (!refusal) continue;
      refusals.push_back(*refusal);
      if (backends.size() > 1) note_once(result, *refusal);
    }
    if (refusals.size() == backends.size()) {
      report_failure({.family = job.family, .name = job.name, .backend = join(backends)}, join(refusals, "; "),
                     job.options.device);
    }
    return all;
  }

 private:
  static Measured time(const Program& program, const InputSource& inputs, WeightRotation& weights, Result& result) {
    std::vector<std::string> kernels;
    for (const Explanation::Step& step : program.explanation().steps) {
      kernels.push_back(step.kernel);
      result.floor_us += step.floor_us;
    }
    result.kernel = join(kernels, " + ");
    Timing timing = time_program(program, inputs(program), weights);
    result.us = timing.us;
    return {result, program.results(), std::move(timing.outputs)};
  }

  void report_failure(Result result, std::string failure, Device device) const {
    result.failure = std::move(failure);
    listener_.result(result);
    if (device != Device::Cpu) cuda::synchronize(nullptr);  // Throws if a kernel's fault has ended the context.
  }

  void note_once(const Result& result, const std::string& refusal) {
    if (!noted_.insert(result.family + result.backend).second) return;
    listener_.note(format("{} {} is not timed on {}: {}", result.family, result.name, result.backend, refusal));
  }

  const Listener& listener_;
  std::set<std::string> noted_;
};

/// Generates and uploads each distinct input once.
class InputStore {
 public:
  struct Entry {
    Input input;
    SharedTensor host;
    Buffer device;
  };

  Entry& find(const Input& input, Device device, int64_t copies) {
    const auto found = std::ranges::find(entries_, input, &Entry::input);
    if (found != entries_.end()) return *found;
    const auto host = std::make_shared<const Tensor>(generate(input));
    return entries_.emplace_back(Entry{input, host, upload(input, *host, device, copies)});
  }

  void drop_all_but(Rows kept) {
    std::erase_if(entries_, [&](const Entry& entry) { return entry.input.rows != kept; });
  }

 private:
  std::vector<Entry> entries_;
};

/// A wrong result has no error figure, so that nobody takes its time for a good one.
void judge(Result& result, std::string_view output, const eval::Verdict& verdict) {
  const Comparison& comparison = verdict.comparison;
  result.relative_error = std::max(result.relative_error, comparison.relative_error);
  if (verdict.holds()) return;
  result.relative_error = NAN;
  if (result.failure.empty()) result.failure = format("{} is wrong: {}", output, to_string(comparison));
}

Tensor widened(const Tensor& tensor) {
  Tensor wide({DType::F32, tensor.type().shape});
  for (int64_t i = 0; i < tensor.type().elements(); ++i) wide.set(i, tensor.at(i));
  return wide;
}

struct Unchecked {
  Result result;
  Observation seen;
};

std::vector<Result> check_case(const Case& item, const std::vector<SharedTensor>& inputs,
                               const std::vector<Unchecked>& all) {
  std::vector<Result> results;
  Observation expected;
  for (const auto& [timed, seen] : all) {
    if (expected.sample != seen.sample) expected = {seen.sample, reference(item, inputs, seen.sample)};
    Result& result = results.emplace_back(timed);
    judge(result, "the result", {compare(widened(seen.outputs[0]), expected.outputs[0]), item.family->tolerance});
    if (seen.outputs.size() > 1)
      judge(result, "the amax", {compare(seen.outputs[1], expected.outputs[1]), kAmaxTolerance});
  }
  return results;
}

/// Keeps the device busy with the next case while other threads compute the references of those before.
class CaseRunner {
 public:
  CaseRunner(const Options& options, const Listener& listener)
      : options_(options), listener_(listener), stopwatch_(listener) {}

  void run(const Case& item) {
    forget_what_differs_from(item);
    const std::vector<Input> inputs = item.family->inputs(item.size);
    std::vector<SharedTensor> tensors(inputs.size());
    const auto addresses = [&](const Program& program) {
      const auto cache_bytes = [&](std::size_t i) { return inputs[i].is_cache() ? program.parameters()[i].bytes : 0; };
      int64_t rotated = 0;
      for (std::size_t i = 0; i < inputs.size(); ++i) rotated += cache_bytes(i);
      const int64_t sets = program.device() == Device::Cpu ? 1 : std::ranges::max(inputs, {}, &Input::sets).sets;
      InputCopies rotation(std::max(copies_needed(program.device(), rotated), sets));
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        for (int64_t copy = 0; copy < std::ssize(rotation); ++copy) {
          Input set = inputs[i];
          // The name is the seed.
          set.name.append((std::ssize(rotation) - 1 - copy) % set.sets, '+');
          InputStore::Entry& entry = store_.find(set, program.device(), std::ssize(rotation));
          tensors[i] = entry.host;
          rotation[copy].push_back(entry.device.data() + copy * cache_bytes(i));
        }
      }
      return rotation;
    };
    std::vector<Unchecked> unchecked;
    for (const Measured& measured : stopwatch_.measure(job_of(item, options_), addresses, weights_)) {
      unchecked.push_back(
          {measured.result, observe(item.family->result_size(item.size), measured.specs, measured.outputs)});
    }
    checks_.push_back(std::async(std::launch::async, check_case, item, tensors, std::move(unchecked)));
    report_checks(kMostPendingChecks);
  }

  /// Reports the checks that have finished, and waits until at most `most_pending` are left.
  void report_checks(std::size_t most_pending) {
    const auto first_is_ready = [&] {
      return checks_[0].wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    };
    while (checks_.size() > most_pending || (!checks_.empty() && first_is_ready())) {
      std::future<std::vector<Result>> check = std::move(checks_.front());
      checks_.pop_front();
      for (const Result& result : check.get()) listener_.result(result);
    }
  }

 private:
  void forget_what_differs_from(const Case& item) {
    const bool same_k = item.size.k == last_.size.k;
    const bool same_weight_shape = same_k && item.size.n == last_.size.n && item.size.groups == last_.size.groups &&
                                   item.size.experts == last_.size.experts;
    if (!same_k) store_ = {};
    if (!same_weight_shape || item.size.kv_heads != last_.size.kv_heads) store_.drop_all_but(Rows::Tokens);
    if (!same_weight_shape || item.family != last_.family) weights_ = {};
    last_ = item;
  }

  const Options& options_;
  const Listener& listener_;
  Stopwatch stopwatch_;
  InputStore store_;
  WeightRotation weights_;
  Case last_;
  std::deque<std::future<std::vector<Result>>> checks_;
};

/// Fills the kernel cache for all cases at once, on all cores.
void precompile_all(std::span<const Case> cases, const Options& options, const ProgressCallback& progress) {
  struct Batch {
    Options options;
    std::vector<Graph> graphs;
  };
  std::map<std::pair<const Family*, std::string>, Batch> batches;
  for (const Case& item : cases) {
    const Job job = job_of(item, options);
    for (const std::string& backend : backends_to_time(options)) {
      Batch& batch = batches[{item.family, backend}];
      batch.options = forcing(backend, job.options);
      if (!refusal_of(job.graph, batch.options)) batch.graphs.push_back(job.graph);
    }
  }
  std::vector<std::future<void>> tasks;
  for (const auto& entry : batches) {
    tasks.push_back(
        std::async(std::launch::async, [&batch = entry.second] { precompile(batch.graphs, batch.options); }));
  }
  for (int64_t i = 0; i < std::ssize(tasks); ++i) {
    progress({"compiling", i, std::ssize(tasks)});
    tasks[i].wait();  // A kernel that does not compile fails again, and is reported, with its own case.
  }
}

void run_alike(std::span<const Case> cases, const Options& options, const Listener& listener) {
  precompile_all(cases, options, listener.progress);
  CaseRunner runner(options, listener);
  try {
    for (int64_t i = 0; i < std::ssize(cases); ++i) {
      listener.progress({"timing", i, std::ssize(cases)});
      runner.run(cases[i]);
    }
  } catch (const std::exception&) {
    runner.report_checks(0);
    throw;
  }
  runner.report_checks(0);
}

}  // namespace

Job job_of(const Case& item, Options options) {
  options.constants = item.family->constants();
  return {std::string(item.family->name), item.name(), item.family->graph(item.size), std::move(options),
          item.family->as_sm80};
}

plan::Target as_sm80(plan::Target target) {
  const plan::Target sm80 = plan::target_named("sm_80");
  target.capability = sm80.capability;
  target.shared_bytes = std::min(target.shared_bytes, sm80.shared_bytes);
  return target;
}

std::unique_ptr<cuda::StandIn> limit_to_sm80(bool is_wanted, const Options& options) {
  if (!is_wanted || options.device == Device::Cpu) return nullptr;
  return std::make_unique<cuda::StandIn>(as_sm80(cuda::current_target()), cuda::actual_target());
}

void run_cases(std::span<const Case> cases, const Options& options, const Listener& listener) {
  for (const bool is_limited : {false, true}) {
    std::vector<Case> alike;
    std::ranges::copy_if(cases, std::back_inserter(alike),
                         [&](const Case& item) { return item.family->as_sm80 == is_limited; });
    const auto limit = limit_to_sm80(is_limited && !alike.empty(), options);
    run_alike(alike, options, listener);
  }
}

void run_job(const Job& job, std::span<const Tensor> inputs, const Listener& listener) {
  std::vector<Buffer> buffers;
  const auto addresses = [&](const Program& program) {
    std::vector<const void*> all;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (i == buffers.size()) {
        buffers.push_back(Buffer::holding(program.device(), program.parameters()[i].encode(inputs[i])));
      }
      all.push_back(buffers[i].data());
    }
    return InputCopies{all};
  };
  listener.progress({"timing", 0, 1});
  WeightRotation weights;
  std::vector<Measured> all = Stopwatch(listener).measure(job, addresses, weights);
  if (all.empty()) return;

  listener.progress({"running the reference", 0, 1});
  eval::Checker checker(ir_of(job.graph), inputs);
  for (auto& [result, specs, outputs] : all) {
    std::vector<Tensor> got;
    for (std::size_t i = 0; i < outputs.size(); ++i) got.push_back(specs[i].decode(outputs[i].read()));
    const std::vector<eval::Verdict> verdicts = checker.judge(std::move(got));
    for (std::size_t i = 0; i < verdicts.size(); ++i) judge(result, format("out{}", i), verdicts[i]);
    listener.result(result);
  }
}

}  // namespace fusemm::bench
