#include <sys/stat.h>

#include <cmath>

#include "bench/runner.h"
#include "cli/commands.h"
#include "cli/inputs.h"
#include "cli/terminal.h"
#include "cuda/device.h"
#include "fusemm/tune.h"
#include "support/files.h"
#include "support/text.h"

namespace fusemm::cli {
namespace {

/// A file that is whole after every `save`, so that a crash loses no row that came before it.
class CsvFile {
 public:
  CsvFile(std::string path, const std::string& header) : path_(std::move(path)), text_(header + '\n') {}

  void add(const std::vector<std::string>& cells) {
    for (const std::string& cell : cells) text_ += quoted(cell) + (&cell == &cells.back() ? '\n' : ',');
  }

  void save() {
    if (!path_.empty()) write_file_atomically(path_, text_);
    if (struct stat file{}; stat(path_.c_str(), &file) == 0 && !S_ISREG(file.st_mode))
      text_.clear();  // Such as a pipe.
  }

 private:
  static std::string quoted(const std::string& cell) {
    if (cell.find_first_of(",\"\n") == std::string::npos) return cell;
    std::string text = "\"";
    for (const char letter : cell) text.append(letter == '"' ? 2 : 1, letter);
    return text + '"';
  }

  std::string path_, text_;
};

std::string time_cell(double us) { return format("{:.3f}", us); }
std::string error_cell(double error) { return format("{:.2e}", error); }

void fail_if_any(const std::vector<std::string>& failures) {
  if (failures.size() == 1) fail("{}", failures[0]);
  if (failures.size() > 1) fail("{} measurements failed; the first: {}", failures.size(), failures[0]);
}

/// Times each back end by way of `measure`, printing and saving the rows as they come.
void compare_backends(const std::string& path, const std::function<void(const bench::Listener&)>& measure) {
  constexpr const char* kRow = "{:<18} {:<17} {:<9} {:>10} {:>8} {:>9}  {}";
  CsvFile csv(path, "family,case,backend,us,relative_error,kernel");
  std::vector<std::string> failures;
  bool has_heading = false;
  const auto add_row = [&](const bench::Result& r) {
    if (r.us > 0) {
      csv.add({r.family, r.name, r.backend, time_cell(r.us), error_cell(r.relative_error), r.kernel});
      csv.save();
      if (!has_heading) print(format(kRow, "family", "case", "back end", "us", "of limit", "error", "kernel"));
      has_heading = true;
      const std::string share = r.floor_us > 0 ? format("{:.0f}%", 100 * r.floor_us / r.us) : "-";
      print(format(kRow, r.family, r.name, r.backend, time_cell(r.us), share, error_cell(r.relative_error), r.kernel));
    }
    if (r.failure.empty()) return;
    failures.push_back(format("{} {} on {}: {}", r.family, r.name, r.backend, r.failure));
    print(format("FAILED {}{}", failures.back(), r.kernel.empty() ? "" : format(" ({})", r.kernel)));
  };
  measure({add_row, print, show_progress});
  fail_if_any(failures);
}

/// Holds the cost model's choices against the tuner's.
class TuningComparison {
 public:
  explicit TuningComparison(const Arguments& arguments)
      : csv_(arguments.csv, "family,case,backend,kernel,estimated_us,us,relative_error,chosen"), all_(arguments.all) {}

  void add(const bench::Job& job) {
    Options options = job.options;
    options.use_tuning_records = false;
    const auto limit = bench::limit_to_sm80(job.as_sm80, options);
    TuningReport report;
    try {
      report = tune(job.graph, options, TuneOptions{.record = false});
    } catch (const Error& error) {
      add_failure(job, error.what());
      cuda::synchronize(nullptr);  // Throws if a kernel's fault has ended the context.
    }
    for (const TuningReport::Step& step : report.steps) {
      if (step.kind == "map" || step.kind == "route") continue;
      add_rows(job, step);
      add_ratio(job, step);
    }
  }

  void finish() const {
    if (steps_ > 0) {
      print(format("The untuned choice takes {:.3f}x the time of the tuned one (geometric mean of {}).",
                   std::exp(log_ratios_ / steps_), counted(steps_, "step")));
    }
    fail_if_any(failures_);
  }

 private:
  void add_rows(const bench::Job& job, const TuningReport::Step& step) {
    for (int i = 0; i < std::ssize(step.candidates); ++i) {
      const TuningReport::Candidate& c = step.candidates[i];
      const bool chosen = i == step.untuned, failed = !c.failure.empty();
      if (failed && !chosen) print(format("discarded {} {}: {}", c.backend, c.kernel, c.failure));
      if (!all_ && !chosen && i != step.winner) continue;
      csv_.add({job.family, job.name, c.backend, c.kernel, time_cell(c.estimated_us), failed ? "" : time_cell(c.us),
                error_cell(c.relative_error), chosen ? "1" : "0"});
    }
    csv_.save();
  }

  void add_ratio(const bench::Job& job, const TuningReport::Step& step) {
    const TuningReport::Candidate& untuned = step.candidates[step.untuned];
    if (!step.winner || !untuned.failure.empty()) return add_failure(job, untuned.kernel + ": " + untuned.failure);
    const TuningReport::Candidate& tuned = step.candidates[*step.winner];
    log_ratios_ += std::log(untuned.us / tuned.us);
    ++steps_;
    print(format("{:<18} {:<17} {:.3f}x  untuned {:.2f} us ({}), tuned {:.2f} us ({})", job.family, job.name,
                 untuned.us / tuned.us, untuned.us, untuned.kernel, tuned.us, tuned.kernel));
  }

  void add_failure(const bench::Job& job, const std::string& failure) {
    failures_.push_back(format("{} {}: {}", job.family, job.name, failure));
    print("FAILED " + failures_.back());
  }

  CsvFile csv_;
  bool all_;
  double log_ratios_ = 0;
  int steps_ = 0;
  std::vector<std::string> failures_;
};

void compare_with_tuner(const Arguments& arguments, std::span<const bench::Job> jobs) {
  TuningComparison comparison(arguments);
  for (int64_t i = 0; i < std::ssize(jobs); ++i) {
    show_progress({"tuning", i, std::ssize(jobs)});
    comparison.add(jobs[i]);
  }
  comparison.finish();
}

void require_device(const Arguments& arguments) {
  if (arguments.options.device == Device::Cpu) {
    if (arguments.tune) fail("--tune needs a GPU, not --device cpu");
  } else if (const auto reason = cuda::unavailable_reason()) {
    fail("bench needs a GPU, or --device cpu: {}", *reason);
  } else {
    print(format("Timing on {}", cuda::current_target().gpu));
  }
}

void bench_program(const Arguments& arguments) {
  const std::string name = arguments.program.substr(arguments.program.rfind('/') + 1);
  const bench::Job job{"program", name, Graph::read(arguments.program), arguments.options};
  require_device(arguments);
  if (arguments.tune) return compare_with_tuner(arguments, {&job, 1});
  if (job.options.constants.empty()) print("No parameter is --constant, so no weights rotate and L2 may hold them.");
  const std::vector<Tensor> inputs = random_inputs(job.graph);
  compare_backends(arguments.csv, [&](const bench::Listener& listener) { run_job(job, inputs, listener); });
}

void bench_suite(const Arguments& arguments) {
  const bench::Suite suite = bench::select_cases({arguments.suite, arguments.families, arguments.cases});
  require_device(arguments);
  if (!suite.skipped.empty()) print(format("Skipping families that are not built: {}", join(suite.skipped)));
  if (arguments.tune) {
    std::vector<bench::Job> jobs;
    for (const bench::Case& item : suite.cases) jobs.push_back(job_of(item, arguments.options));
    return compare_with_tuner(arguments, jobs);
  }
  compare_backends(arguments.csv,
                   [&](const bench::Listener& listener) { run_cases(suite.cases, arguments.options, listener); });
}

}  // namespace

void bench_command(const Arguments& arguments) {
  if (!arguments.program.empty()) return bench_program(arguments);
  if (arguments.suite.empty() && arguments.cases.empty()) fail("bench needs a PROGRAM, --suite CSV or --case MxNxK");
  bench_suite(arguments);
}

}  // namespace fusemm::cli
