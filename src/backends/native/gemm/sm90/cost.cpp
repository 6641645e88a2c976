#include "backends/native/gemm/sm90/cost.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "plan/features.h"

namespace fusemm::native::sm90 {
namespace {

double reread_bytes(const Problem& problem, const Config& config, const Layout& layout, Share load) {
  if (load.batch == 0) return 0;
  struct Axis {
    double tiles, tile_bytes;
  };
  Axis down{std::ceil(load.m / config.tokens()),
            std::min<double>(load.m, config.tokens()) * static_cast<double>(problem.k * problem.token_bytes())};
  Axis across{static_cast<double>(ceil_div(problem.n, layout.columns)),
              config.weight_rows() * weight_row_bytes(problem)};
  const double kept = gpu_model(problem.target).l2_kept_bytes;
  // A block takes an expert's tiles one after another, while every other block streams weights of its own.
  if (problem.combine) {
    const double between = across.tile_bytes / config.split * problem.target.sm_count * config.blocks_per_sm;
    return load.batch * (down.tiles - 1) * across.tiles * across.tile_bytes * std::min(between / kept, 1.0);
  }
  if (goes_down_weights(problem)) std::swap(down, across);
  const double raster_group = std::min<double>(config.raster_group, down.tiles);
  const double waves_per_group = std::max(1.0, raster_group * across.tiles / problem.target.sm_count);
  const double across_reads = across.tiles * across.tile_bytes <= kept ? 1 : std::ceil(down.tiles / raster_group);
  const double down_reads = raster_group * down.tile_bytes <= kept ? 1 : waves_per_group;
  return load.batch *
         ((across_reads - 1) * across.tiles * across.tile_bytes + (down_reads - 1) * down.tiles * down.tile_bytes);
}

/// How much slower an SM's tensor cores are than an H100's, as those of an H20 are.
double throttling(const plan::Target& target) {
  static const plan::Target kH100 = plan::target_named("h100");
  return kH100.half_flops_per_us / target.half_flops_per_us * target.sm_count / kH100.sm_count;
}

/// A stage of `tiled` on an H100, from the times of its main loops' instructions and of its loads.
double rough_step_ns(const Problem& problem, const Config& config, const Layout& layout) {
  constexpr double kLoadingRate = 110;
  const double n = config.mma_n;
  const double mmas = config.consumers * config.repeats_m * config.tile_k * problem.token_bytes() / 32.0;
  const double dense = n * (layout.promoted ? 0.35 : 0.3);
  const double mixed = layout.promoted ? 0.36 * n + 8 : std::max(dense, 22.0);
  const double mma = std::max(problem.narrow() != nullptr ? mixed : dense, 0.3 * n * throttling(problem.target));
  return std::max(mmas * mma, layout.stage_bytes / kLoadingRate);
}

PartialSumCosts partial_sum_costs(const Problem& problem, const Config& config, const Layout& layout) {
  // Nanoseconds, and bytes in each. They are not fitted, since that would move the splits that were timed.
  constexpr double kSending = 300, kWritingRate = 60, kTransit = 600, kReadingRate = 80, kAddingRate = 120;
  const double step = rough_step_ns(problem, config, layout), bytes = config.partial_sum_bytes();
  return {(kSending + bytes / kWritingRate) / step, (kTransit + bytes / kReadingRate) / step,
          bytes / kAddingRate / step};
}

/// What a load comes to with one option.
struct Totals {
  double matmuls = 0, tokens = 0, token_tiles = 0, token_clusters = 0;
  double rereading_matmuls = 0;  ///< Those with several clusters of tokens.
  double reread_bytes = 0;
};

Totals totals_of(const Problem& problem, const Config& config, const Layout& layout, std::span<const Share> load) {
  Totals totals;
  for (const Share& share : load) {
    const double clusters = std::ceil(share.m / (config.tokens() * config.weight_multicast()));
    totals.matmuls += share.batch;
    totals.tokens += share.batch * share.m;
    totals.token_tiles += share.batch * std::ceil(share.m / config.tokens());
    totals.token_clusters += share.batch * clusters;
    totals.rereading_matmuls += clusters > 1 ? share.batch : 0;
    totals.reread_bytes += reread_bytes(problem, config, layout, share);
  }
  return totals;
}

class Estimate {
 public:
  Estimate(const Problem& problem, const Config& config, const Layout& layout, const CostConstants& constants,
           const Totals& totals)
      : problem_(problem),
        config_(config),
        layout_(layout),
        constants_(constants),
        costs_(is_steady() ? constants.steady : constants.streaming),
        totals_(totals),
        blocks_(totals.token_clusters * static_cast<double>(layout.weight_clusters * config.cluster_size())),
        steps_(static_cast<double>(ceil_div(layout.k_steps, config.split))),
        sms_(std::floor(problem.target.sm_count * gpu_model(problem.target).usable_share.at(config.cluster_size()))),
        rounds_(std::ceil(blocks_ / sms_)),
        waves_(std::ceil(rounds_ / config.blocks_per_sm)),
        early_(problem.pdl.is_on && !config.stream_k && (is_tiled() || !problem.expert_rows)
                   ? std::clamp(sms_ * config.blocks_per_sm / blocks_ - 1, 0.0, 1.0)
                   : 0),
        pipeline_steps_(std::min<double>(steps_, layout.stages)),
        token_bytes_(
            static_cast<double>(std::min<int64_t>(problem.m, config.tokens()) * config.tile_k * problem.token_bytes())),
        tensor_step_(tensor_step()) {}

  double nanoseconds() const {
    // Stream-K takes megabytes of workspace, so it must not win a tie. It also does all its tiles in a run with fewer
    // tokens, which outweighs what it can save of one wave among many.
    const double stream_k_handicap = waves_ > 3 ? 1.04 : 1.015;
    return native::soft_max({sm_time() + fixed_time(), memory_time()}, costs_.outer_softness) *
           (config_.stream_k ? stream_k_handicap : 1);
  }

 private:
  double soft_max(std::initializer_list<double> limits) const { return native::soft_max(limits, costs_.softness); }

  bool is_tiled() const { return config_.kind == Kind::Tiled; }

  bool is_steady() const { return is_tiled() && !problem_.expert_rows; }

  bool is_persistent() const { return is_tiled() || problem_.expert_rows; }

  /// Within a layer, even the first wave takes the places that another kernel gives up, an SM's all at once.
  bool follows_other_kernels() const {
    const bool is_in_layer =
        problem_.pdl.has_neighbours || problem_.prologue || problem_.direct_epilogue.code.rearranges;
    return problem_.pdl.is_on && is_in_layer && problem_.m <= plan::kFewTokens;
  }

  /// Of a block's loads of weights, those that come from the GPU's memory. Other blocks bring the rest into L2.
  double missed_share() const { return totals_.matmuls / totals_.token_tiles; }

  double saved_steps() const { return config_.stream_k ? steps_ - layout_.last_wave.steps : 0; }
  double preloaded_steps() const { return early_ * pipeline_steps_; }
  double prefetched_steps() const { return std::min<double>(layout_.prefetch_steps, steps_ - pipeline_steps_); }
  double memory_ns(double bytes) const { return bytes / problem_.target.bytes_per_us * 1e3; }

  double sm_time() const {
    const double mean_busy = is_steady() ? blocks_ * steps_ * tensor_step_ / problem_.target.sm_count : 0;
    const double power = mean_busy * constants_.power_per_busy_sm + l2_bytes() * costs_.power_per_l2_byte +
                         (totals_.reread_bytes + helper_reread_bytes()) * costs_.power_per_reread_byte;
    const double latency = costs_.load_latency + missed_share() * costs_.miss_latency;
    // An SM's blocks end together, so a later wave fills all its places even if other SMs get none.
    const bool is_crowded = follows_other_kernels();
    const double most_blocks = waves_ > 1 || is_crowded ? waves_ * config_.blocks_per_sm : rounds_;
    const bool is_mostly_preloaded = 2 * preloaded_steps() >= steps_;
    const double loads = (is_crowded && !is_mostly_preloaded ? most_blocks : rounds_) * steps_ - saved_steps();
    const double serial_steps = waves_ * steps_ - saved_steps();
    return soft_max({(most_blocks * steps_ - saved_steps()) * tensor_step_ + power,
                     loads * (layout_.weight_bytes + token_bytes_) / costs_.sm_bytes_per_ns,
                     serial_steps * warpgroup_step(),
                     (serial_steps - preloaded_steps() - prefetched_steps()) * latency / (layout_.stages - 1)});
  }

  double fixed_time() const {
    const bool shares_sms = config_.blocks_per_sm > 1;
    // With experts, a cluster's blocks meet while they wait for the counts.
    const double steady_cluster = config_.weight_multicast() > 1 ? constants_.weight_cluster : constants_.token_cluster;
    const double cluster = is_steady() ? steady_cluster : is_tiled() ? 0 : constants_.streamed_cluster;
    const double cold_start = is_persistent() ? costs_.persistent_cold_start : waves_ * constants_.streamed_cold_start;
    const double early_start = shares_sms ? constants_.shared_start : 0;
    const double preloading = shares_sms ? memory_ns(blocks_ * preloaded_steps() * layout_.weight_bytes) : 0;
    return costs_.launch + (config_.cluster_size() > 1 ? cluster : 0) + (early_ < 1 ? cold_start : early_start) +
           waves_ * tile_end() + (rounds_ > waves_ ? constants_.crowding : 0) + preloading * constants_.preload_share +
           stream_k_time() + prologue_ns(problem_, config_.consumers, std::min(blocks_, sms_));
  }

  double stream_k_time() const {
    if (!config_.stream_k) return 0;
    const device::StreamK& plan = layout_.last_wave.plan;
    const double partial_sums = std::max(plan.shared_tiles, plan.helpers) * config_.cluster_size();
    return constants_.stream_k_overhead + partial_sums * config_.partial_sum_bytes() * constants_.per_partial_byte;
  }

  /// Helpers of the same weights' tiles are in step only if each has a part of one tail.
  double helper_reread_bytes() const {
    const device::StreamK& plan = layout_.last_wave.plan;
    if (plan.helpers == 0) return 0;
    const double in_step = plan.helpers == plan.shared_tiles ? 0.5 : 1;
    const double bytes = 1.0 * plan.shared_tiles * plan.tail.value * config_.token_multicast() * layout_.weight_bytes;
    return in_step * bytes * (1 - totals_.matmuls / totals_.token_clusters) * constants_.helper_reread_share;
  }

  double mmas_per_warpgroup() const { return config_.repeats_m * config_.tile_k * problem_.token_bytes() / 32.0; }

  double promotion_per_row() const {
    const int granularity = config_.transposed ? layout_.token_granularity : layout_.weight_granularity;
    const double scaling =
        granularity == 1 ? constants_.fine_scaling_per_row : costs_.scaling_per_row * 128 / granularity;
    return layout_.promoted ? costs_.promotion_per_row + (granularity == 0 ? 0 : scaling) : 0;
  }

  double decoding() const {
    // With many tokens the two kernels have the same loop, and only `tiled` has been timed widely.
    const LoopCosts& costs = config_.mma_n > 64 && !problem_.expert_rows ? constants_.steady : costs_;
    if (problem_.token_bytes() == 2) return costs.half_decoding + config_.mma_n * costs.half_decoding_per_token;
    const double in_pieces = layout_.wgmma_n < config_.mma_n ? constants_.per_piece_token : 0;
    return costs.fp8_decoding + config_.mma_n * (costs.fp8_decoding_per_token + in_pieces);
  }

  /// What one stage costs an SM that has enough warps to stay busy.
  double tensor_step() const {
    const double mmas = config_.consumers * mmas_per_warpgroup();
    const double multiplying = mmas * config_.mma_n * costs_.mma_per_row * throttling(problem_.target);
    if (const NarrowWeights* weights = problem_.narrow()) {
      // The instructions for each register that bring its codes together.
      const double gathering = weights->is_packed ? 0 : layout_.reorders_tokens ? 0.4 : 1.5;
      const double extra =
          weights->decoder.extra_instructions + gathering - (weights->decoder.folds_scale && !layout_.promoted ? 1 : 0);
      return soft_max({multiplying, config_.consumers * config_.repeats_m * config_.tile_k / 16.0 *
                                        (decoding() + extra * costs_.per_decoding_instruction)});
    }
    const double read_bytes =
        mmas * 32 * (config_.mma_n + 64.0 * config_.mma_n / std::min(layout_.wgmma_n, config_.mma_n));
    const double writing = is_steady() ? (layout_.weight_bytes + token_bytes_) * constants_.per_written_byte : 0;
    return soft_max(
        {multiplying + mmas * config_.mma_n * promotion_per_row(), read_bytes * costs_.mma_per_read_byte + writing});
  }

  /// What one stage takes a warpgroup that has the SM to itself.
  double warpgroup_step() const {
    const double promotions = layout_.promoted ? config_.tile_k / 128.0 * config_.repeats_m * config_.mma_n / 128 : 0;
    const bool is_alone = !is_tiled() && config_.consumers * config_.blocks_per_sm == 1;
    const bool awaits_scales = is_alone && problem_.has_block_scales() && config_.mma_n <= 32;
    return tensor_step_ / config_.consumers + costs_.stage_latency + mmas_per_warpgroup() * costs_.mma_latency +
           promotions * costs_.promotion_latency +
           (awaits_scales ? config_.tile_k / 128.0 * constants_.scales_latency : 0);
  }

  double tile_end() const {
    const double tokens = totals_.tokens / totals_.token_tiles;
    if (!is_tiled()) {
      return tokens * config_.mma_m() * constants_.reduction_per_element + (config_.split - 1) * constants_.per_split;
    }
    const double scattering = config_.transposed && problem_.narrow() == nullptr ? costs_.scattered_per_element : 0;
    const int64_t subtiles = ceil_div(config_.repeats_m * config_.mma_n / problem_.part_count(), layout_.subtile);
    return costs_.tile_overhead + static_cast<double>(subtiles) * costs_.per_subtile +
           tokens * layout_.columns * (problem_.result_bytes * costs_.staged_per_byte + scattering);
  }

  double l2_bytes() const {
    return blocks_ * steps_ *
           (static_cast<double>(layout_.weight_bytes) / config_.weight_multicast() +
            token_bytes_ / config_.token_multicast());
  }

  double memory_time() const {
    const auto n = static_cast<double>(problem_.n), k = static_cast<double>(problem_.k);
    const double short_runs =
        problem_.narrow() != nullptr ? 0 : costs_.short_run_penalty * 128 / (config_.tile_k * problem_.token_bytes());
    const double loading_blocks = config_.stream_k ? sms_ : std::min(blocks_, sms_ * config_.blocks_per_sm);
    const double in_flight = loading_blocks * pipeline_steps_ * layout_.weight_bytes * missed_share();
    const double penalty = (is_steady() ? constants_.read_penalty : 0) + short_runs + costs_.starving_bytes / in_flight;
    const double reads = totals_.matmuls * (1 + penalty) + totals_.rereading_matmuls * costs_.reread_penalty;
    const double bytes = reads * n * problem_.part_count() * weight_row_bytes(problem_) + totals_.reread_bytes +
                         helper_reread_bytes() +
                         totals_.tokens * (k * problem_.token_bytes() + n * problem_.result_bytes);
    const double bridge = blocks_ * (preloaded_steps() + prefetched_steps()) * layout_.weight_bytes;
    const double stalls = costs_.stalled_share * waves_ + (is_steady() ? constants_.last_end_share : 0);
    const double time = memory_ns(bytes) + costs_.memory_pause * std::exp(-bridge / costs_.bridging_bytes) +
                        stalls * tile_end() + costs_.tail_share * (steps_ - saved_steps()) * tensor_step_;
    const double empty_places = is_persistent() || rounds_ == 1 ? 0 : rounds_ * sms_ / blocks_ - 1;
    // Split blocks that start late fill their pipelines just while the prologue needs the memory.
    constexpr double kLateBlocksNs = 2000;
    const double stall = problem_.prologue && config_.split > 1 && rounds_ > 1 ? kLateBlocksNs : 0;
    return time * (1 + constants_.lopsided_penalty * empty_places) + stall;
  }

  const Problem& problem_;
  const Config& config_;
  const Layout& layout_;
  const CostConstants& constants_;
  const LoopCosts& costs_;
  Totals totals_;
  double blocks_, steps_, sms_;
  double rounds_, waves_;  ///< The blocks of an SM, and the turns in which it takes them.
  /// The share of the next kernel's blocks that find a free place, and load weights while they wait.
  double early_;
  double pipeline_steps_;
  double token_bytes_;  ///< Of one stage.
  double tensor_step_;
};

}  // namespace

double reread_bytes(const Problem& problem, const Config& config, const Layout& layout) {
  return reread_bytes(problem, config, layout,
                      (problem.expert_rows ? skewed_load(problem) : even_load(problem)).front());
}

LastWave last_wave(const Problem& problem, const Config& config, const Layout& layout) {
  return share_last_wave(problem.batch * layout.token_clusters * layout.weight_clusters,
                         problem.target.sm_count / config.cluster_size(), layout.k_steps,
                         partial_sum_costs(problem, config, layout));
}

double estimate_us(const Problem& problem, const Config& config, const Layout& layout, std::span<const Share> load,
                   const CostConstants& constants) {
  return Estimate(problem, config, layout, constants, totals_of(problem, config, layout, load)).nanoseconds() / 1e3;
}

double estimate_us(const Problem& problem, const Config& config, const Layout& layout) {
  const CostConstants& constants = gpu_model(problem.target).fitted;
  return expected_us(problem, [&](const Load& load) { return estimate_us(problem, config, layout, load, constants); });
}

}  // namespace fusemm::native::sm90
