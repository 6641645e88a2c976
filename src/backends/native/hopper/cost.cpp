#include "backends/native/hopper/cost.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fusemm::native::hopper {
namespace {

/// The share of the SMs that clusters of each size can use: a cluster lies within one group of at most 18.
constexpr std::array kUsableShare{0.0, 1.0, 1.0, 0.89, 0.91, 0.84, 0.78, 0.8, 0.91};

class Estimate {
 public:
  Estimate(const Problem& problem, const Config& config, const Layout& layout, const Machine& machine)
      : problem_(problem),
        config_(config),
        layout_(layout),
        machine_(machine),
        blocks_(static_cast<double>(layout.jobs * config.cluster_size())),
        steps_(static_cast<double>(ceil_div(layout.steps, config.split))),
        sms_(std::floor(problem.target.sm_count * kUsableShare.at(config.cluster_size()))),
        tokens_(static_cast<double>(std::min<int64_t>(problem.m, layout.transposed ? config.right : config.left()))),
        token_bytes_(tokens_ * config.depth * problem.token_bytes()) {}

  double nanoseconds() const {
    const double traffic = l2_bytes();
    const double rounds = std::ceil(blocks_ / sms_);
    const double together = std::min<double>(rounds, config_.residents);
    const double waves = std::ceil(rounds / together);
    const double busy =
        soft_max({rounds * steps_ * tensor_step() + traffic * machine_.power_per_l2_byte,
                  rounds * steps_ * (layout_.weight_bytes + token_bytes_) / machine_.sm_bytes_per_ns,
                  rounds * steps_ * layout_.weight_bytes / weight_readers() / machine_.sm_weight_bytes_per_ns,
waves * steps_ * warpgroup_step(), waves * steps_ * machine_.load_latency / (layout_.stages - 1)});
    // Unless the next kernel's blocks wait beside ours, they start only when these have gone.
    const bool waits_beside = problem_.overlap && together < config_.residents;
    const double starts = (waits_beside ? 0 : machine_.cold_start) * (config_.kind == Kind::Streamed ? waves : 1);
    const double ends = machine_.launch + (config_.cluster_size() > 1 ? machine_.cluster_overhead : 0) + starts + waves * tile_end() + (together > 1 ? machine_.crowding : 0);
    return soft_max({busy + ends, memory_time(), traffic / machine_.l2_bytes_per_ns});
  }

 private:
  double soft_max(std::initializer_list<double> limits) const {
    double sum = 0;
    for (const double limit : limits) sum += std::pow(limit, machine_.softness);
    return std::pow(sum, 1 / machine_.softness);
  }

  /// The blocks that read each weight; it comes from the card's memory for only one of them.
  double weight_readers() const { return std::ceil(static_cast<double>(problem_.m) / tokens_); }

  double mmas_per_warpgroup() const { return config_.blocks * config_.depth * problem_.token_bytes() / 32.0; }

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
    const double promoting = layout_.promoted ? mmas * config_.right * machine_.promotion_per_row : 0;
    return soft_max({multiplying + promoting, read_bytes * machine_.mma_per_read_byte});
  }

  /// What one stage takes a warpgroup that has the SM to itself.
  double warpgroup_step() const {
    const double promotions = layout_.promoted ? config_.depth / 128.0 * config_.blocks * config_.right / 128 : 0;
    return tensor_step() / config_.consumers + machine_.stage_latency + mmas_per_warpgroup() * machine_.mma_latency +
           promotions * machine_.promotion_latency;
  }

  double tile_end() const {
    const double elements = tokens_ * (layout_.transposed ? config_.left() : config_.right);
    if (config_.kind == Kind::Tiled)
      return machine_.tile_overhead + elements * problem_.result_bytes * machine_.staged_per_byte;
    return elements * machine_.exchange_per_element + (config_.split - 1) * machine_.per_split;
  }

  double l2_bytes() const {
    const int weight_sharers = layout_.transposed ? config_.cluster_right : config_.cluster_left;
    const int token_sharers = layout_.transposed ? config_.cluster_left : config_.cluster_right;
    return blocks_ * steps_ *
           (static_cast<double>(layout_.weight_bytes) / weight_sharers + token_bytes_ / token_sharers);
  }

  double memory_time() const {
    const auto size = [&](int64_t rows, int64_t columns) {
      return static_cast<double>(problem_.batch * rows * columns);
    };
    const bool is_int4 = problem_.int4() != nullptr;
    const double weights = size(problem_.n, problem_.k) * (is_int4 ? 0.52 : problem_.token_bytes());
    const double penalty = is_int4 ? 0 : machine_.short_run_penalty * 128 / (config_.depth * problem_.token_bytes());
    const bool shared_by_all = (layout_.transposed ? layout_.right_count : layout_.left_count) == 1;
    const double rest =
        size(problem_.m, problem_.k) * problem_.token_bytes() + size(problem_.m, problem_.n) * problem_.result_bytes;
    return (weights * (1 + penalty + (shared_by_all ? 0 : machine_.reread_penalty)) + rest) / problem_.target.bytes_per_us * 1e3 +
           (layout_.prefetch_steps > 0 ? 0 : machine_.memory_pause);
  }

  const Problem& problem_;
  const Config& config_;
  const Layout& layout_;
  const Machine& machine_;
  double blocks_, steps_, sms_;
  double tokens_, token_bytes_;  ///< Those of one tile that exist, and their bytes in one stage.
};

}  // namespace

double estimate_us(const Problem& problem, const Config& config, const Layout& layout, const Machine& machine) {
  return Estimate(problem, config, layout, machine).nanoseconds() / 1e3;
}

}  // namespace fusemm::native::hopper
