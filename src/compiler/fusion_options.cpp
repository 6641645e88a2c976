#include "compiler/fusion_options.h"

#include <algorithm>

#include "backends/native/backend.h"

namespace fusemm::compiler {

std::vector<plan::Family> families_for(const Platform& platform, std::string_view kernel_prefix) {
  std::vector<plan::Family> families = std::ranges::find(platform.backends, "", &Backend::exclusion)->families;
  const std::string_view forced = kernel_prefix.substr(0, kernel_prefix.find(' '));
  std::ranges::stable_partition(families, [&](const plan::Family& family) {
    return std::ranges::any_of(family.kernels, [&](std::string_view name) { return name.starts_with(forced); });
  });
  return families;
}

passes::FuseOptions fusion_options(const Platform& platform, const Options& options) {
  const std::vector<plan::Family> families = families_for(platform, options.kernel);
  passes::FuseOptions result{
      .constants = options.constants, .precision = options.precision, .batch_invariant = options.batch_invariant};
  result.packing = [families](const plan::WeightUse& use) -> std::optional<plan::Packing> {
    for (const plan::Family& family : families) {
      if (family.packing == nullptr) continue;
      const auto answer = family.packing(use);
      if (const auto* packing = std::get_if<plan::Packing>(&answer)) return *packing;
    }
    return std::nullopt;
  };
  result.may_detach_epilogues = !platform.target.is_cpu() && !platform.target.is_hopper() && !options.strict &&
                                options.backend.empty() && options.kernel.empty() && !options.batch_invariant;
  // On the CPU too, so that it runs the plan that a GPU would.
  result.takes_attention = [](const ir::AttentionSizes& sizes, int64_t score_factors) {
    return native::attention_refusal(sizes, score_factors).empty();
  };
  for (const plan::Family& family : families) {
    if (!result.transposes && family.transposes != nullptr) result.transposes = family.transposes;
    result.has_paired_b |= family.has_paired_b;
    result.has_block_sums |= family.has_block_sums;
    result.has_fixed_epilogues |= family.has_fixed_epilogues;
  }
  return result;
}

passes::FuseOptions fusion_options(const plan::Target& target, const Options& options) {
  return fusion_options({target, backends_for(target, options)}, options);
}

}  // namespace fusemm::compiler
