#include <algorithm>
#include <cmath>
#include <memory>

#include "backends/native/gemm/portable/source.h"
#include "backends/native/kernels.h"
#include "cuda/kernel.h"
#include "plan/features.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

using portable::Config;
using portable::Schedule;
using portable::SourceWriter;

/// The largest tile's rate. It is on the low side, so that a vendor's library wins the matmuls that it accepts.
double flops_per_us(const portable::Arithmetic& arithmetic, const plan::Target& target) {
  constexpr double kHalfFlopsPerSm = 1.5e6;
  const double half_rate = std::min(kHalfFlopsPerSm, 0.6 * target.half_flops_per_us / target.sm_count);
  return half_rate * (arithmetic.tensor_cores ? 2.0 : 0.5) / arithmetic.bytes();
}

/// Blocks run in waves, one to an SM. A step takes as long as its MMAs, its loads or their latency.
double estimate_us(const Config& config, const Schedule& schedule, const plan::Matmul& matmul, int64_t m,
                   const plan::Target& target) {
  constexpr double kLaunchUs = 3, kBlockUs = 1.5, kLatencyUs = 0.7, kLoadUs = 0.02, kEdgeSlowness = 3;
  const portable::TileShape& tile = config.tile;
  const int64_t batches = matmul.shares_rows() ? std::min(matmul.batch, m) : matmul.batch;
  const int64_t rows = matmul.shares_rows() ? m / batches : m;
  const double blocks = 1.0 * batches * ceil_div(rows, tile.rows) * schedule.column_tiles;
  const double mmas_us =
      2.0 * tile.rows * tile.columns * config.tile_k / (tile.efficiency * flops_per_us(config.arithmetic, target));
  const double loads_us = kLoadUs * (config.a.runs * config.a.loads() + config.b.runs * config.b.loads());
  const double step_us = std::max({mmas_us, loads_us, kLatencyUs * config.parts / config.sets});
  const double block_us = kBlockUs + step_us * (schedule.inner_steps + kEdgeSlowness * schedule.edge_steps);
  return kLaunchUs + std::ceil(blocks / target.sm_count) * block_us;
}

plan::Candidate candidate_of(const std::shared_ptr<const SourceWriter>& writer, const Config& config,
                             const Schedule& schedule, const cuda::LaunchShape& shape, const plan::Request& request) {
  const auto source = [=, pdl = request.pdl] { return writer->source(config, pdl); };
  const auto load = [=, target = request.target]() -> plan::Launcher {
    return [=, kernel = cuda::Kernel(cuda::compile(source(), target))](const plan::Bindings& bindings) {
      ArgumentList::Words words;
      writer->arguments().bind(bindings, words);
      Schedule copy = schedule;
      cuda::LaunchShape launched = shape;
      if (bindings.rows != 0) {
        copy.row_tiles = static_cast<int>(ceil_div(bindings.rows, config.tile.rows));
        launched.grid[0] = copy.row_tiles * copy.column_tiles;
      }
      std::array<void*, 2> arguments{words.data(), &copy};
      kernel.launch(launched, arguments.data(), bindings.stream);
    };
  };
  return {.kernel = format("portable {}x{}", config.tile.rows, config.tile.columns),
          .state_bytes = writer->state_bytes(),
          .takes_fewer_rows = !config.a.transposed,  // A vector along the rows must divide them.
          .source = source,
          .load = load};
}

}  // namespace

plan::Offer offer_portable(const plan::Matmul& matmul, const plan::Request& request) {
  constexpr int64_t kMostK = int64_t{1} << 33;  // Steps are counted in 32 bits.
  const plan::Target& target = request.target;
  if (target.capability < 80) return plan::Offer::refuse(format("it needs sm_80 or later, not {}", target.name()));
  if (auto reason = plan::beyond_plain_epilogue(matmul, "the portable kernel")) return plan::Offer::refuse(*reason);
  if (std::max({matmul.batch, matmul.m, matmul.n}) > INT32_MAX || matmul.k > kMostK) {
    return plan::Offer::refuse(format("batch, M and N must be at most {} and K at most {}, but are {}, {}, {} and {}",
                                      INT32_MAX, kMostK, matmul.batch, matmul.m, matmul.n, matmul.k));
  }

  const auto writer = std::make_shared<const SourceWriter>(matmul, request);
  plan::Offer offer;
  double best_us = HUGE_VAL;
  double best_bucket_us = HUGE_VAL;
  for (const Config& config : portable::configurations(matmul, request)) {
    const Schedule schedule = portable::schedule_of(config, matmul, request.buffers);
    const double blocks = 1.0 * (matmul.shares_rows() ? 1 : matmul.batch) * schedule.row_tiles * schedule.column_tiles;
    const int64_t shared_bytes = writer->shared_bytes(config);
    const bool overflows = matmul.shares_rows() && (schedule.row_tiles + matmul.batch) * config.tile.rows > INT32_MAX;
    if (blocks > INT32_MAX || overflows) {
      offer.refusal = "the result has more tiles than one launch can have; split the batch";
    } else if (shared_bytes > target.shared_bytes) {
      offer.refusal = format("the epilogue's row and column values need {} bytes of shared memory, and a block has {}",
                             shared_bytes, target.shared_bytes);
    } else {
      const cuda::LaunchShape shape{.grid = {static_cast<unsigned>(blocks), 1, 1},
                                    .threads = portable::kThreads,
                                    .shared_bytes = static_cast<unsigned>(shared_bytes),
                                    .pdl = request.pdl.starts_early,
                                    .wants_l1 = true};
      plan::Candidate& added = offer.candidates.emplace_back(candidate_of(writer, config, schedule, shape, request));
      added.estimated_us = estimate_us(config, schedule, matmul, plan::bucket_of(matmul.m), target);
      best_bucket_us = std::min(best_bucket_us, added.estimated_us);
      best_us = std::min(best_us, estimate_us(config, schedule, matmul, matmul.m, target));
    }
  }
  if (offer.candidates.empty()) return offer;

  // The bucket ranks the tiles, so that its token counts share a kernel. The real count sets the scale.
  best_us = std::max(best_us, 1.5 * plan::roofline_of(request.step, target).us());
  for (plan::Candidate& candidate : offer.candidates) candidate.estimated_us *= best_us / best_bucket_us;
  offer.refusal.clear();
  return offer;
}

}  // namespace fusemm::native
