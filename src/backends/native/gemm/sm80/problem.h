#pragma once

#include "backends/native/gemm/common/problem.h"
#include "backends/native/gemm/common/search.h"

namespace fusemm::native::sm80 {

struct Variant;
struct Config;
struct Layout;

/// What decides the order of a sum, where K is not split among blocks.
struct SumOrder {
  int teams = 1, tile_k = 64;
};

/// A matmul in the terms of `mma`. The block scales of FP8 weights are the first of `supplied`.
struct Problem : GemmProblem {
  using Variant = sm80::Variant;
  using Option = RatedConfig<Config, Layout>;

  std::optional<SuppliedFactor> token_scales;
  std::optional<SumOrder> fixed_order;  ///< In batch-invariant mode.

  bool has_block_scales() const { return token_scales || (dense() != nullptr && supplied[0]); }
  /// Whether FP8 passes through the 16-bit tensor cores: the GPU has no others, or only wgmma or tcgen05 reaches them.
  bool widens_fp8() const {
    return ir::is_fp8(tokens.data.dtype) && (!target.has_fp8() || target.is_hopper() || target.has_tensor_memory());
  }
};

/// These two are the plan::Family's.
std::variant<plan::Packing, std::string> packing(const plan::WeightUse& use);
bool transposes(const plan::Matmul& matmul, const plan::Access& data);

/// The problem, or the reason why this kernel cannot take the matmul.
std::variant<Problem, std::string> describe(const plan::Matmul& matmul, const plan::Request& request);

}  // namespace fusemm::native::sm80
