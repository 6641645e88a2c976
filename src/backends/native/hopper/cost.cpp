#include "backends/native/hopper/cost.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fusemm::native::hopper {
namespace {

/// The share of the SMs that clusters of each size can use: a cluster lies within one group of at most 18.
constexpr std::array kUsableShare{0.0, 1.0, 1.0, 0.89, 0.91, 0.84, 0.78, 0.8, 0.91};
/// What L2 holds while other data stream through it. Each of its halves has a copy.
constexpr double kKeptBytes = 24e6;

/// `batch` products of `m` tokens each.
struct Load {
  double batch, m;
};

/// All experts alike, or an eighth of them with every token. A masked buffer is taken to be half full.
Load load_of(const Problem& problem, bool skewed) {
  const auto batch = static_cast<double>(problem.batch), m = static_cast<double>(problem.m);
  if (!problem.groups) return {batch, m};
  const double busy = skewed ? std::ceil(batch / 8) : batch;
  if (problem.groups->masked) return {busy, std::ceil(skewed ? m : m / 2)};
  return {std::min(busy, m), std::ceil(m / busy)};
}

double weight_row_bytes(const Problem& problem) {
  constexpr double kInt4WithScales = 0.52;
  return static_cast<double>(problem.k) * (problem.int4() != nullptr ? kInt4WithScales : problem.token_bytes());
}

double reread_bytes(const Problem& problem, const Config& config, const Layout& layout, Load load) {
  struct Side {
    double tiles, tile_bytes;
  };
  Side down{std::ceil(load.m / config.tokens()),
            std::min<double>(load.m, config.tokens()) * static_cast<double>(problem.k * problem.token_bytes())};
  Side across{static_cast<double>(ceil_div(problem.n, layout.columns)),
              config.weight_rows() * weight_row_bytes(problem)};
  if (config.transposed && !problem.groups) std::swap(down, across);
  const double band = std::min<double>(config.band, down.tiles);
  const double waves_per_band = std::max(1.0, band * across.tiles / problem.target.sm_count);
  const double across_reads = across.tiles * across.tile_bytes <= kKeptBytes ? 1 : std::ceil(down.tiles / band);
  const double down_reads = band * down.tile_bytes <= kKeptBytes ? 1 : waves_per_band;
  return load.batch *
         ((across_reads - 1) * across.tiles * across.tile_bytes + (down_reads - 1) * down.tiles * down.tile_bytes);
}

class Estimate {
 public:
  Estimate(const Problem& problem, const Config& config, const Layout& layout, const Machine& machine, Load load)
      : problem_(problem),
        config_(config),
        layout_(layout),
        machine_(machine),
        load_(load),
        token_clusters_(std::ceil(load.m / (config.tokens() * config.weight_sharers()))),
        blocks_(load.batch * token_clusters_ * static_cast<double>(layout.weight_clusters * config.cluster_size())),
        steps_(static_cast<double>(ceil_div(layout.steps, config.split))),
        sms_(std::floor(problem.target.sm_count * kUsableShare.at(config.cluster_size()))),
        tokens_(std::min<double>(load.m, config.tokens())),
        token_bytes_(
            static_cast<double>(std::min<int64_t>(problem.m, config.tokens()) * config.depth * problem.token_bytes())),
        reread_bytes_(reread_bytes(problem, config, layout, load)) {}

  double nanoseconds() const {
    const double traffic = l2_bytes();
    const double rounds = std::ceil(blocks_ / sms_);
    const double together = std::min<double>(rounds, config_.residents);
    const double waves = std::ceil(rounds / together);
    // The next kernel's blocks take whatever places are free, and fill their rings with weights while they wait.
    const double free_places = problem_.target.sm_count * config_.residents - blocks_;
    const double early = problem_.overlap ? std::clamp(free_places / blocks_, 0.0, 1.0) : 0;
    const double preloaded_steps = early * std::min<double>(steps_, layout_.stages);
    const double power = traffic * machine_.power_per_l2_byte + reread_bytes_ * machine_.power_per_reread_byte;
    const double busy =
        soft_max({rounds * steps_ * tensor_step() + power,
                  rounds * steps_ * (layout_.weight_bytes + token_bytes_) / machine_.sm_bytes_per_ns,
                  rounds * steps_ * layout_.weight_bytes / weight_readers() / machine_.sm_weight_bytes_per_ns,
                  waves * steps_ * warpgroup_step(),
                  (waves * steps_ - preloaded_steps) * machine_.load_latency / (layout_.stages - 1)});
    const double starts = (early < 1               ? machine_.cold_start
                           : config_.residents > 1 ? machine_.shared_start
                                                   : 0) *
                          (config_.kind == Kind::Streamed ? waves : 1);
    const double ends = machine_.launch + (config_.cluster_size() > 1 ? machine_.cluster_overhead : 0) + starts +
                        waves * tile_end() + (together > 1 ? machine_.crowding : 0);
    const double preloaded_bytes = blocks_ * preloaded_steps * layout_.weight_bytes;
    const double pause = machine_.memory_pause * std::exp(-preloaded_bytes / machine_.bridging_bytes);
    return soft_max({busy + ends, memory_time() + pause}, machine_.outer_softness);
  }

 private:
  double soft_max(std::initializer_list<double> limits) const { return soft_max(limits, machine_.softness); }

  static double soft_max(std::initializer_list<double> limits, double order) {
    double sum = 0;
    for (const double limit : limits) sum += std::pow(limit, order);
    return std::pow(sum, 1 / order);
  }

  /// The blocks that read each weight; it comes from the card's memory for only one of them.
  double weight_readers() const { return std::ceil(load_.m / tokens_); }

  double mmas_per_warpgroup() const { return config_.blocks * config_.depth * problem_.token_bytes() / 32.0; }

  double promotion_per_row() const {
    const int granule = config_.transposed ? layout_.token_granule : layout_.weight_granule;
    const double scaling = granule == 1 ? machine_.fine_scaling_per_row : machine_.scaling_per_row * 128 / granule;
    return layout_.promoted ? machine_.promotion_per_row + (granule == 0 ? 0 : scaling) : 0;
  }

  /// What one stage costs an SM that has enough warps to stay busy.
  double tensor_step() const {
    const double mmas = config_.consumers * mmas_per_warpgroup();
    const double multiplying = mmas * config_.right * machine_.mma_per_row;
    if (problem_.int4() != nullptr) {
      const double word = problem_.token_bytes() == 2
                              ? machine_.half_word + config_.right * machine_.half_word_per_token
                              : machine_.fp8_word + config_.right * machine_.fp8_word_per_token;
      return soft_max({multiplying, config_.consumers * config_.blocks * config_.depth / 16.0 * word});
    }
    const double read_bytes = mmas * 32 * (config_.right + 64.0 * config_.right / layout_.chunk);
    return soft_max(
        {multiplying + mmas * config_.right * promotion_per_row(), read_bytes * machine_.mma_per_read_byte});
  }

  /// What one stage takes a warpgroup that has the SM to itself.
  double warpgroup_step() const {
    const double promotions = layout_.promoted ? config_.depth / 128.0 * config_.blocks * config_.right / 128 : 0;
    return tensor_step() / config_.consumers + machine_.stage_latency + mmas_per_warpgroup() * machine_.mma_latency +
           promotions * machine_.promotion_latency;
  }

  double tile_end() const {
    if (config_.kind == Kind::Streamed) {
      return tokens_ * config_.left() * machine_.exchange_per_element + (config_.split - 1) * machine_.per_split;
    }
    const double scattering = config_.transposed && problem_.int4() == nullptr ? machine_.scattered_per_element : 0;
    const int64_t slices =
        ceil_div(config_.transposed ? config_.right : config_.blocks * layout_.columns, layout_.slice);
    return machine_.tile_overhead + static_cast<double>(slices) * machine_.per_slice +
           tokens_ * layout_.columns * (problem_.result_bytes * machine_.staged_per_byte + scattering);
  }

  double l2_bytes() const {
    return blocks_ * steps_ *
           (static_cast<double>(layout_.weight_bytes) / config_.weight_sharers() +
            token_bytes_ / config_.token_sharers());
  }

  double memory_time() const {
    const auto n = static_cast<double>(problem_.n), k = static_cast<double>(problem_.k);
    const double short_runs =
        problem_.int4() != nullptr ? 0 : machine_.short_run_penalty * 128 / (config_.depth * problem_.token_bytes());
    const double weights = n * problem_.part_count() * weight_row_bytes(problem_) *
                           (1 + short_runs + (token_clusters_ > 1 ? machine_.reread_penalty : 0));
    const double rest = load_.m * (k * problem_.token_bytes() + n * problem_.result_bytes);
    return (load_.batch * (weights + rest) + reread_bytes_) / problem_.target.bytes_per_us * 1e3;
  }

  const Problem& problem_;
  const Config& config_;
  const Layout& layout_;
  const Machine& machine_;
  Load load_;
  double token_clusters_, blocks_, steps_, sms_;
  double tokens_;       ///< Those of one tile that exist.
  double token_bytes_;  ///< Of one stage.
  double reread_bytes_;
};

}  // namespace

double reread_bytes(const Problem& problem, const Config& config, const Layout& layout) {
  return reread_bytes(problem, config, layout, load_of(problem, /*skewed=*/true));
}

double estimate_us(const Problem& problem, const Config& config, const Layout& layout, const Machine& machine) {
  const auto us = [&](bool skewed) {
    return Estimate(problem, config, layout, machine, load_of(problem, skewed)).nanoseconds() / 1e3;
  };
  return problem.groups ? std::sqrt(us(false) * us(true)) : us(false);
}

}  // namespace fusemm::native::hopper
