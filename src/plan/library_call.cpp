#include "plan/library_call.h"

#include <algorithm>
#include <cmath>

namespace fusemm::plan {

int64_t library_scratch_bytes(const Matmul& matmul) {
  constexpr int64_t kMebibyte = 1 << 20;
  constexpr int64_t kTile = 128;
  constexpr int64_t kShortestSplit = 128;
  // In doubles, since the product may overflow.
  double partial_bytes = bits_of(matmul.accumulator) / 8.0;
  for (const int64_t count :
       {matmul.batch, round_up(matmul.m, kTile), round_up(matmul.n, kTile), matmul.k / kShortestSplit}) {
    partial_bytes *= static_cast<double>(count);
  }
  return kMebibyte * static_cast<int64_t>(std::min(32.0, 1 + std::ceil(partial_bytes / kMebibyte)));
}

double library_time_us(const Request& request, const Slowdown& slowdown) {
  constexpr double kLaunchUs = 4;
  const Roofline roofline = roofline_of(request.step, request.target);
  // Loads and math overlap, though not fully where they take about as long.
  return kLaunchUs + std::cbrt(std::pow(slowdown.memory * roofline.memory_us, 3) +
                               std::pow(slowdown.compute * roofline.compute_us, 3));
}

}  // namespace fusemm::plan
