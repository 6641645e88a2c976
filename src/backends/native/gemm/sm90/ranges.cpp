#include "backends/native/gemm/sm90/ranges.h"

#include <algorithm>
#include <cmath>

#include "backends/native/gemm/sm90/options.h"

namespace fusemm::native::sm90 {
namespace {

/// The four buckets up to here have one kernel each. The seven above share as many.
constexpr int64_t kFewTokens = 64;
constexpr std::size_t kMostSharedKernels = 7;
constexpr int kRangesPerBucket = 4;

/// Some token counts, for which the greatest stands, and the kernels that they may still have.
class Range {
 public:
  /// `problem` is left with that count.
  Range(Problem& problem, int64_t end) : end_(end) {
    problem.m = end;
    for (const Variant& variant : variants_of(problem)) {
      const std::vector<Option> options = options_of(problem, variant);
      if (!options.empty()) choices_.push_back(std::ranges::min(options, {}, &Option::us));
    }
    std::ranges::stable_sort(choices_, {}, &Option::us);
  }

  int64_t end() const { return end_; }

  /// Adds its best kernel, unless that is there already.
  void choose_into(std::vector<Variant>& kernels) const {
    if (!choices_.empty() && std::ranges::count(kernels, best()) == 0) kernels.push_back(best());
  }

  void keep_only(const std::vector<Variant>& kernels) {
    std::erase_if(choices_, [&](const Option& each) { return std::ranges::count(kernels, each.config) == 0; });
  }

  /// What it would lose without a kernel. The top of a bucket never gives way, since servers pad to it.
  double worth_of(const Variant& kernel) const {
    if (choices_.empty() || best() != kernel) return 0;
    if (choices_.size() == 1 || plan::bucket_of(end_) == end_) return INFINITY;
    return std::log(choices_[1].us / choices_[0].us);
  }

 private:
  const Variant& best() const { return choices_[0].config; }

  int64_t end_;
  std::vector<Option> choices_;  ///< The quickest first.
};

std::vector<Range> ranges_above_few(Problem& problem) {
  std::vector<Range> ranges;
  for (int64_t start = kFewTokens; plan::bucket_of(start + 1) > start; start = ranges.back().end()) {
    const int64_t width = (plan::bucket_of(start + 1) - start) / kRangesPerBucket;
    for (int i = 1; i <= kRangesPerBucket; ++i) ranges.emplace_back(problem, start + i * width);
  }
  return ranges;
}

void limit_kernels(std::vector<Range>& ranges) {
  std::vector<Variant> kernels;
  for (const Range& range : ranges) range.choose_into(kernels);
  const auto worth = [&](const Variant& kernel) {
    double total = 0;
    for (const Range& range : ranges) total += range.worth_of(kernel);
    return total;
  };
  while (true) {
    for (Range& range : ranges) range.keep_only(kernels);
    if (kernels.size() <= kMostSharedKernels) return;
    kernels.erase(std::ranges::min_element(kernels, {}, worth));
  }
}

}  // namespace

std::vector<Variant> variants_for_bucket(const Problem& problem) {
  const int64_t bucket = plan::bucket_of(problem.m);
  Problem resized = problem;
  std::vector<Variant> kernels;
  // Experts' tiles are as full as their counts make them, whatever M is.
  if (bucket <= kFewTokens || problem.expert_rows) {
    Range(resized, bucket).choose_into(kernels);
    return kernels;
  }

  std::vector<Range> ranges = ranges_above_few(resized);
  limit_kernels(ranges);
  for (const Range& range : ranges) {
    if (plan::bucket_of(range.end()) == bucket) range.choose_into(kernels);
  }
  return kernels;
}

}  // namespace fusemm::native::sm90
