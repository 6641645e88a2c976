#include <algorithm>

#include "compiler/explain/page.h"
#include "compiler/units.h"
#include "fusemm/tune.h"
#include "support/text.h"

namespace fusemm {
namespace {

using compiler::time_text;

constexpr std::size_t kMostDiscardedListed = 8;

/// The finalists and the best of each back end, fastest first.
std::vector<int> worth_listing(const TuningReport::Step& step) {
  std::vector<int> timed;
  for (int i = 0; i < step.candidates.size(); ++i) {
    if (step.candidates[i].failure.empty()) timed.push_back(i);
  }
  std::ranges::sort(timed, {}, [&](int i) { return std::tuple(step.winner != i, step.candidates[i].us, i); });
  std::vector<int> listed;
  for (const int i : timed) {
    const auto has_same_backend = [&](int j) { return step.candidates[j].backend == step.candidates[i].backend; };
    if (step.candidates[i].finalist || std::ranges::none_of(listed, has_same_backend)) listed.push_back(i);
  }
  return listed;
}

void write_step(compiler::Page& page, const TuningReport::Step& step) {
  page.line(format("{} {}: {}; the GPU's limit is {}", step.kind,
                   compiler::sizes_text(step.kind, step.batch, step.m, step.n, step.k),
                   compiler::count_text(std::ssize(step.candidates), "candidate"), time_text(step.floor_us)));
  for (const int i : worth_listing(step)) {
    const TuningReport::Candidate& candidate = step.candidates[i];
    const double ratio = step.winner ? candidate.us / step.candidates[*step.winner].us : 1;
    page.line(format("  {:>8}  {:>6}  {}: {}{}", time_text(candidate.us),
                     step.winner == i ? "winner" : format("{:.2f}x", ratio), candidate.backend, candidate.kernel,
                     i == step.untuned ? "  (the cost model's choice)" : ""));
  }
  std::vector<std::string> discarded;
  for (const TuningReport::Candidate& candidate : step.candidates) {
    if (candidate.failure.empty()) continue;
    discarded.push_back(format("{}: {}: {}", candidate.backend, candidate.kernel, candidate.failure));
  }
  if (discarded.size() > kMostDiscardedListed) {
    discarded[kMostDiscardedListed - 1] = format("and {} more", discarded.size() - kMostDiscardedListed + 1);
    discarded.resize(kMostDiscardedListed);
  }
  page.fields("discarded", discarded);
}

}  // namespace

std::string TuningReport::text() const {
  compiler::Page page;
  page.line(format("Tuned {} on {}", compiler::count_text(std::ssize(steps), "step"), card));
  for (const Step& step : steps) {
    page.line("");
    write_step(page, step);
  }
  page.line("");
  page.line(file.empty() ? "Nothing was recorded." : format("Recorded in {}", file));
  return page.text();
}

}  // namespace fusemm
