#include "fusemm/tune.h"

#include <algorithm>
#include <numeric>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "fusemm/graph.h"
#include "support/text.h"

namespace fusemm::cli {
namespace {

void list_candidates(const TuningReport::Step& step) {
  std::vector<int> order(step.candidates.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, {}, [&](int i) { return std::pair(!step.candidates[i].failure.empty(), step.candidates[i].us); });
  print(format("\nEvery candidate for the {} of {} x {} x {}", step.kind, step.m, step.n, step.k));
  print(format("{:>10} {:>10} {:>8}  {:<9} {}", "us", "estimated", "error", "back end", "kernel"));
  for (const int i : order) {
    const TuningReport::Candidate& c = step.candidates[i];
    print(format("{:>10.2f} {:>10.2f} {:>8.1e}  {:<9} {}{}{}{}", c.us, c.estimated_us, c.relative_error, c.backend,
                 c.kernel, step.winner == i ? " [winner]" : "", step.untuned == i ? " [cost model]" : "",
                 c.failure.empty() ? "" : format(" [discarded: {}]", c.failure)));
  }
}

}  // namespace

void tune_command(const Arguments& arguments) {
  const TuningReport report = tune(Graph::read(arguments.program), arguments.options, ProgressCallback(show_progress));
  warn(report.warnings);
  print(report.text());
  if (arguments.all) std::ranges::for_each(report.steps, list_candidates);
  const auto lost = std::ranges::count_if(report.steps, [](const TuningReport::Step& step) { return !step.winner; });
  if (lost > 0) fail("every candidate failed for {}", counted(lost, "step"));
}

}  // namespace fusemm::cli
