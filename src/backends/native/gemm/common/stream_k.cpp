#include "backends/native/gemm/common/stream_k.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/integers.h"

namespace fusemm::native {
namespace {

constexpr int64_t kMostHelpersPerTile = 8;

/// The most runs of `other` steps that a run of `length` can touch, where both sorts are laid end to end.
double overlaps(int64_t length, int64_t other) {
  return static_cast<double>(ceil_div(length + other - std::gcd(length, other), other));
}

}  // namespace

device::StreamK whole_tiles(int64_t tiles) { return {.whole_tiles = static_cast<unsigned>(tiles)}; }

LastWave share_last_wave(int64_t tiles, int64_t clusters, int64_t k_steps, const PartialSumCosts& costs) {
  const int64_t shared = tiles % clusters;
  LastWave best{whole_tiles(tiles), static_cast<double>(k_steps)};
  if (shared == 0 || k_steps < 2 || shared * k_steps > INT32_MAX / 2) return best;
  const auto consider = [&](int64_t helpers, int64_t tail) {
    if (tail < 1 || tail >= k_steps) return;
    const int64_t share = ceil_div(shared * tail, helpers);
    const double helping = static_cast<double>(share) + overlaps(share, tail) * costs.sending + costs.transit;
    const double steps = std::max(static_cast<double>(k_steps - tail), helping) + overlaps(tail, share) * costs.adding;
    if (steps >= best.steps) return;
    best = {{static_cast<unsigned>(tiles - shared), static_cast<int>(shared),
             static_cast<int>(ceil_div(shared * tail, share)), device::divisor(tail), device::divisor(share)},
            steps};
  };
  const auto balance = [&](int64_t helpers) {
    const double tiles_each = static_cast<double>(shared) / static_cast<double>(helpers);
    const double overhead = std::ceil(tiles_each) * costs.sending + costs.transit;
    const auto tail = static_cast<int64_t>((static_cast<double>(k_steps) - overhead) / (1 + tiles_each));
    for (const int64_t near : {tail - 1, tail, tail + 1}) consider(helpers, near);
    if (helpers > shared) consider(helpers, tail / (helpers / shared) * (helpers / shared));
  };
  // Where the counts divide each other, shares and tails end together, which saves partial sums.
  const int64_t idle = clusters - shared;
  for (int64_t each = 1; each <= std::min(idle / shared, kMostHelpersPerTile); ++each) balance(each * shared);
  if (idle < shared) balance(ceil_div(shared, ceil_div(shared, idle)));
  if (idle < kMostHelpersPerTile * shared) balance(idle);
  return best;
}

}  // namespace fusemm::native
