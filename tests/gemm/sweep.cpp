#include "tests/gemm/sweep.h"

#include <algorithm>
#include <map>

#include "fusemm/explain.h"
#include "support/parallel.h"
#include "support/text.h"
#include "tests/support/tensors.h"

namespace fusemm::gemm_test {
namespace {

/// cp.async neither transposes, nor ends a row within 16 bytes.
bool needs_tma(const Layer& layer) {
  const auto is_ragged = [&](DType dtype) { return layer.k * bits_of(dtype) % 128 != 0; };
  return layer.a_rows_inner || is_ragged(layer.a) || (!layer.constant && (layer.b_rows_inner || is_ragged(layer.b)));
}

/// Sorted, so that the cost model has no say in what is tested.
std::vector<std::string> kernels_for(const Layer& layer, std::string_view option) {
  if (!target().is_hopper() && needs_tma(layer)) return {};
  const plan::Offer offer = offer_for(layer);
  std::vector<std::string> kernels;
  for (const plan::Candidate& candidate : offer.candidates) {
    if (candidate.kernel.find(option) != std::string::npos) kernels.push_back(candidate.kernel);
  }
  EXPECT_FALSE(kernels.empty()) << layer.description() << ": " << offer.refusal;
  std::ranges::sort(kernels);
  return kernels;
}

std::set<std::string> variants_of(const std::vector<std::string>& kernels, std::string_view part = "") {
  std::set<std::string> variants;
  for (const std::string& kernel : kernels) {
    if (kernel.find(part) != std::string::npos) variants.insert(variant_of(kernel));
  }
  return variants;
}

}  // namespace

std::string variant_of(const std::string& kernel) {
  return kernel.substr(0, std::min(kernel.find(" cluster="), kernel.find(" split=")));
}

void Sweep::add_all(const Layer& layer) {
  const std::vector<std::string> kernels = kernels_for(layer, option_);
  add_variants(layer, kernels, variants_of(kernels));
}

void Sweep::add(const std::vector<Layer>& layers) {
  constexpr std::size_t kStride = 37;  // A prime above any number of variants, so that the turns reach them all.
  std::set<std::string> chosen;
  for (const Layer& layer : layers) {
    const std::vector<std::string> kernels = kernels_for(layer, option_);
    for (const char* kind :
         target().is_hopper() ? std::array{"tiled", "streamed"} : std::array{"residents=1", "residents=2"}) {
      const std::set<std::string> variants = variants_of(kernels, kind);
      if (variants.empty() || std::ranges::any_of(variants, [&](const auto& each) { return chosen.contains(each); }))
        continue;
      chosen.insert(*std::next(variants.begin(), static_cast<int64_t>(turn_ * kStride % variants.size())));
    }
    add_variants(layer, kernels, chosen);
  }
  ++turn_;
}

void Sweep::add_variants(const Layer& layer, const std::vector<std::string>& kernels,
                         const std::set<std::string>& variants) {
  test::Case each{.graph = layer.graph(),
                  .options = layer.options(),
                  .most_steps = 1,
                  .reference_key = std::to_string(cases_.size())};
  if (layer.plant) {
    each.inputs = test::random_inputs(each.graph);
    layer.plant(each.inputs);
  }
  for (const std::string& kernel : kernels) {
    if (!variants.contains(variant_of(kernel))) continue;
    each.name = format("{}, {}", layer.description(), kernel);
    each.options.kernel = kernel;
    cases_.push_back(each);
  }
}

void Sweep::expect_one_step_of_each_kernel() const {
  EXPECT_FALSE(cases_.empty());
  parallel_for(std::ssize(cases_), 1, [&](int64_t i, int64_t) {
    Options options = cases_[i].options;
    options.target = target().name();
    const Explanation explanation = explain(cases_[i].graph, options);
    ASSERT_EQ(explanation.steps.size(), 1) << cases_[i].name << "\n" << explanation.text();
    EXPECT_EQ(explanation.steps[0].kernel, options.kernel) << cases_[i].name;
  });
}

void Sweep::expect_matches_reference() const {
  // Neighbours mostly share a kernel. Dealt out in rounds, different ones are compiled side by side.
  std::map<std::string, std::size_t> seen;
  std::multimap<std::size_t, const test::Case*> rounds;
  for (const test::Case& each : cases_) {
    rounds.emplace(seen[variant_of(each.name)]++, &each);
  }
  std::vector<test::Case> dealt;
  for (const auto& [round, each] : rounds) dealt.push_back(*each);
  test::expect_all_match_reference(dealt);
}

}  // namespace fusemm::gemm_test
