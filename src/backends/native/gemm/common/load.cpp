#include "backends/native/gemm/common/load.h"

#include <algorithm>

namespace fusemm::native {

Load even_load(const GemmProblem& problem) {
  const auto batch = static_cast<double>(problem.batch), m = static_cast<double>(problem.m);
  if (!problem.expert_rows) return {{{batch, m}}};
  if (problem.expert_rows->masked) return {{{batch, std::ceil(m / 2)}}};
  return {{{std::min(batch, m), std::ceil(m / batch)}}};
}

Load skewed_load(const GemmProblem& problem) {
  const double hot = std::ceil(static_cast<double>(problem.batch) / 8);
  const double cold = std::min(2 * hot, static_cast<double>(problem.batch) - hot);
  const auto m = static_cast<double>(problem.m);
  if (problem.expert_rows->masked) return {{{hot, m}, {cold, std::ceil(m / 6)}}};
  const double cold_tokens = cold == 0 ? 0 : std::floor(m / 4);
  return {{{std::min(hot, m - cold_tokens), std::ceil((m - cold_tokens) / hot)},
           {std::min(cold, cold_tokens), std::ceil(cold_tokens / std::max(cold, 1.0))}}};
}

Load routed_load(const GemmProblem& problem, double hot) {
  const auto batch = static_cast<double>(problem.batch), m = static_cast<double>(problem.m);
  const std::array<Share, 2> kinds{{{batch / 8, hot * m / batch}, {batch * 7 / 8, (8 - hot) / 7 * m / batch}}};
  Load load;
  for (std::size_t i = 0; i < load.size(); ++i) {
    const auto [experts, mean] = kinds[i / 2];
    const double busy = -std::expm1(-mean), tokens = mean / busy, spread = std::sqrt(tokens - 1);
    load[i] = {experts * busy / 2, tokens + (i % 2 == 0 ? spread : -spread)};
  }
  return load;
}

double soft_max(std::initializer_list<double> limits, double order) {
  // Planning spends much of its time here, and floats are quicker.
  const double most = std::max(limits);
  const auto power = static_cast<float>(order);
  float sum = 0;
  for (const double limit : limits) sum += limit == most ? 1 : std::pow(static_cast<float>(limit / most), power);
  return most * std::pow(sum, 1 / power);
}

double prologue_ns(const GemmProblem& problem, int warpgroups, double blocks) {
  constexpr double kTripNs = 700;
  if (!problem.prologue) return 0;
  const int64_t tiles =
      problem.prologue->for_warpgroups(warpgroups).tiles(problem.m * problem.prologue->rows_per_token);
  return kTripNs * (1 + std::ceil(static_cast<double>(tiles) / blocks));
}

double weight_row_bytes(const GemmProblem& problem) {
  double bits = problem.weight_bits();
  if (const NarrowWeights* weights = problem.narrow()) {
    for (const std::optional<plan::Factor>& factor : factors_of(weights->format)) {
      if (factor && factor->rows == 1 && factor->k != 0)
        bits += bits_of(factor->dtype) / static_cast<double>(factor->k);
    }
  }
  return static_cast<double>(problem.k) * bits / 8;
}

}  // namespace fusemm::native
