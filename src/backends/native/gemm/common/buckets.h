#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "plan/features.h"
#include "plan/target.h"

// Which kernels a layer compiles for all its token counts. `Problem` is a family's, as search.h describes it.
namespace fusemm::native {

/// Some token counts, for which the greatest stands, and the kernels that they may still have.
template <class Problem>
class TokenRange {
  using Variant = typename Problem::Variant;
  using Option = typename Problem::Option;

 public:
  /// `problem` is left with that count.
  TokenRange(Problem& problem, int64_t end) : end_(end) {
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

  /// What it would lose without a kernel. The top of a bucket counts most, since servers pad to it.
  double worth_of(const Variant& kernel) const {
    if (choices_.empty() || best() != kernel) return 0;
    if (choices_.size() == 1) return INFINITY;
    constexpr double kTopWeight = 20;
    return std::log(choices_[1].us / choices_[0].us) * (plan::bucket_of(end_) == end_ ? kTopWeight : 1);
  }

 private:
  const Variant& best() const { return choices_[0].config; }

  int64_t end_;
  std::vector<Option> choices_;  ///< The quickest first.
};

template <class Problem>
void limit_kernels(std::vector<TokenRange<Problem>>& ranges, std::size_t most) {
  std::vector<typename Problem::Variant> kernels;
  for (const auto& range : ranges) range.choose_into(kernels);
  const auto worth = [&](const auto& kernel) {
    double total = 0;
    for (const auto& range : ranges) total += range.worth_of(kernel);
    return total;
  };
  while (true) {
    for (auto& range : ranges) range.keep_only(kernels);
    if (kernels.size() <= most) return;
    kernels.erase(std::ranges::min_element(kernels, {}, worth));
  }
}

/// The kernels that a layer uses in M's bucket.
///
/// A tile that suits the top of a bucket may be half empty near its bottom, so each quarter of the larger buckets
/// chooses for itself, and so do the counts just past its halves, which fit round tiles worst. Where a layer would then
/// need more than eleven, those that gain least are given up. Its twelfth kernel is for M = 1, whose source has no
/// strides between rows.
template <class Problem>
auto variants_for_bucket(Problem problem) {
  // The four buckets up to kFewTokens have one kernel each. The seven above share as many.
  using plan::kFewTokens;
  constexpr int64_t kMostSharedKernels = 7, kRangesPerBucket = 4, kRaggedTokens = 256;
  const int64_t bucket = plan::bucket_of(problem.m);
  std::vector<typename Problem::Variant> kernels;
  // Experts' tiles are as full as their counts make them, whatever M is.
  if (bucket <= kFewTokens || problem.expert_rows) {
    TokenRange(problem, bucket).choose_into(kernels);
    return kernels;
  }

  std::vector<TokenRange<Problem>> ranges;
  for (int64_t start = kFewTokens; plan::bucket_of(start + 1) > start; start = ranges.back().end()) {
    const int64_t width = (plan::bucket_of(start + 1) - start) / kRangesPerBucket;
    for (int i = 0; i < kRangesPerBucket; ++i) {
      if (i % 2 == 0 && start >= kRaggedTokens) ranges.emplace_back(problem, start + i * width + 1);
      ranges.emplace_back(problem, start + (i + 1) * width);
    }
  }
  limit_kernels(ranges, kMostSharedKernels);
  for (const auto& range : ranges) {
    if (plan::bucket_of(range.end()) == bucket) range.choose_into(kernels);
  }
  return kernels;
}

}  // namespace fusemm::native
