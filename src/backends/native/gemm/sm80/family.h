#pragma once

#include <vector>

#include "backends/native/gemm/sm80/config.h"

// What the candidate search (common/search.h) calls.
namespace fusemm::native::sm80 {

using Option = Problem::Option;

/// One that suits few tokens. It depends neither on M and the batch, nor on a prologue or a combine.
SumOrder order_for_any_count(Problem problem);

/// The kernels that are worth trying for M's bucket.
std::vector<Variant> variants_of(const Problem& problem);

/// The splits that suit a kernel.
std::vector<Option> options_of(const Problem& problem, const Variant& variant);

/// The same tile with fewer stages.
std::vector<Option> neighbours_of(const Problem& problem, const Option& option);

/// By the start of its name, with any split and pipeline. A tuning record may come from another M.
std::optional<Option> option_named(const Problem& problem, std::string_view name);

/// The text that instantiates kernels/gemm/sm80/kernel.cuh. It does not depend on M, N or K.
plan::KernelSource generate(const Problem& problem, const Variant& variant, const Layout& layout);

/// Compiles the kernel and loads it on the current device.
plan::Launcher load(const Problem& problem, const Config& config, const Layout& layout);

}  // namespace fusemm::native::sm80
