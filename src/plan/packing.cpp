#include "plan/packing.h"

namespace fusemm::plan {

WeightUse use_of(const Matmul& matmul, const Operand& weights) {
  const int64_t batch = weights.data.block(Batch) == 0 ? 1 : matmul.batch;
  return {format_of(weights), format_of(matmul.a), matmul.compute, batch, matmul.n, matmul.k};
}

Arrangement group_major(const Factor& factor, const WeightUse& use) {
  const int64_t groups = factor.k == 0 ? 1 : ceil_div(use.k, factor.k);
  const int64_t length = round_up(use.n, 128 / bits_of(factor.dtype));
  std::vector<Term> terms;
  if (use.batch > 1) terms.push_back({.axis = Batch, .stride = groups * length});
  if (use.n > 1) terms.push_back({.axis = Row});
  if (groups > 1) terms.push_back({.axis = Column, .stride = length, .divisor = factor.k});
  return {terms, use.batch * groups, length, "group by group"};
}

bool repays_transposing(const Matmul& matmul, const Access& data) {
  constexpr double kLargeInt8Matmul = 1 << 28;  // In multiply-adds.
  if (matmul.k % 16 != 0) return false;
  if (matmul.compute == DType::E4M3) return ir::is_fp8(data.dtype);
  const double size = static_cast<double>(matmul.batch * matmul.m * matmul.n) * static_cast<double>(matmul.k);
  return matmul.compute == DType::S8 && size > kLargeInt8Matmul;
}

}  // namespace fusemm::plan
