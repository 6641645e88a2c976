// The constants were fitted to the times of about 2,000 candidates on an H100, for 94 shapes. 26 of those are the
// benchmark suite's. The tcgen05 loop was never timed: it has wgmma's, only to put its candidates in some order.

#include "backends/native/attention/cost.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/attention/problem.cuh"

namespace fusemm::native::attention {
namespace {

constexpr double kKib = 1024;

class Estimate {
 public:
  Estimate(const Task& task, const Config& config)
      : task_(task),
        config_(config),
        sequences_(sequences(task, config)),
        rows_(static_cast<double>(std::min<int64_t>(config.rows, task.rows()))),
        keys_(static_cast<double>(sequences_ * ceil_div(task.reach(), 64) * 64)),
        together_(ceil_div(config.blocks, task.target.sm_count)),
        is_even_(std::max<int64_t>(sequences_, config.blocks) % std::min<int64_t>(sequences_, config.blocks) == 0) {}

  double us() const {
    constexpr double kStartUs = 2.17, kColdStartUs = 0.392, kSearchUs = 0.884;
    constexpr double kPower = 5.89;  // How sharply the tighter limit alone decides.
    const double limits = std::pow(memory_us(), kPower) + std::pow(pipeline_us(), kPower);
    return kStartUs + (waits_beside() ? 0 : kColdStartUs) + (task_.requests > 1 ? kSearchUs : 0) +
           std::pow(limits, 1 / kPower) + segments_us() + merge_us();
  }

 private:
  /// Whether the next launch finds room on each SM.
  bool waits_beside() const {
    return together_ == 1 && residents(task_, config_) == 2 && !keeps_blocks_apart(task_, config_);
  }
  double own_keys() const { return keys_ / config_.blocks; }
  double record_kib() const { return rows_ * 4 * static_cast<double>(task_.v_size) / kKib; }

  double memory_us() const {
    // Other tiles of rows find most keys in L2, if their blocks keep in step.
    constexpr double kReread = 0.288, kUnevenReread = 0.32;
    constexpr double kSlack = 1.01, kQueue = 0.0469, kShortQueueBytes = 64 * kKib;
    const auto tiles = static_cast<double>(row_tiles(task_, config_)),
               key_bytes = static_cast<double>(task_.key_bytes());
    const double bytes = keys_ / tiles * (1 + (is_even_ ? kReread : kUnevenReread) * (tiles - 1)) * key_bytes;
    constexpr double kSecondBlock = 1.02;  // It lengthens the queue too. Not fitted: this only settles ties.
    const double queued_bytes = config_.stages * config_.keys * key_bytes * (together_ > 1 ? kSecondBlock : 1);
    const double queue = std::max(queued_bytes / kShortQueueBytes, 1.0);
    return bytes / task_.target.bytes_per_us * kSlack * (1 + kQueue * std::log2(queue));
  }

  /// A stage is either on its way or in use.
  double pipeline_us() const {
    constexpr double kTripUs = 0.765;
    const double busy_us = config_.uses_tma() ? wgmma_us() : mma_sync_us();
    return std::max(busy_us, (own_keys() / config_.keys * kTripUs + busy_us / together_) / config_.stages);
  }

  double mma_sync_us() const {
    // For 16 keys by 128 dimensions: what one warp takes by itself, and what it takes of its SM.
    constexpr double kWarpUs = 0.195, kSmUs = 0.0174, kOctetUs = 0.00796, kSharingWarpUs = 0.123, kSharingSmUs = 0.0371;
    constexpr double kFixedWork = 1.3;  // The softmax and the copies, which do not grow with the heads.
    const double units = own_keys() / 16 * (kFixedWork + static_cast<double>(task_.qk_size + task_.v_size) / 256);
    if (config_.loop == Loop::KeysOnM)
      return units * std::hypot(kWarpUs / config_.warps(), together_ * (kSmUs + config_.rows / 8.0 * kOctetUs));
    return units * std::max(kSharingWarpUs, together_ * std::ceil(rows_ / 16) * kSharingSmUs);
  }

  double wgmma_us() const {
    // A warpgroup does these in turn. Another on its SM fills most of the gaps.
    constexpr double kStepUs = 0.154, kSoftmaxUs = 0.00614, kWideningUs = 0.00311, kSharing = 1.42;
    constexpr double kDimensionsPerUs = 32 * 1755;
    const double reading_queries = std::max(1.0, 0.5 + 32.0 / config_.keys);  // That outlasts a product with few keys.
    const double products_us =
        (static_cast<double>(task_.qk_size) * reading_queries + static_cast<double>(task_.v_size)) / kDimensionsPerUs;
    const double widening_us =
        ir::is_fp8(task_.keys.dtype) ? static_cast<double>(task_.elements_per_key()) / 256 * kWideningUs : 0;
    return std::ceil(own_keys() / config_.keys) * (kStepUs + config_.keys * (products_us + kSoftmaxUs + widening_us)) *
           (together_ * config_.m > 64 ? kSharing : 1);
  }

  /// Starting and ending each.
  double segments_us() const {
    constexpr std::array kSegmentUs{0.347, 1.62, 0.535, 0.535};  // By loop.
    constexpr double kQueryKibUs = 0.0167, kRecordKibUs = 0.00631;
    const auto count = static_cast<double>(ceil_div(sequences_, config_.blocks) + (is_even_ ? 0 : 1));
    const double query_kib = rows_ * 2 * static_cast<double>(task_.qk_size) / kKib;
    const int copies = config_.loop == Loop::KeysOnM ? config_.warps() : 1;
    return count * (kSegmentUs.at(static_cast<int>(config_.loop)) +
                    copies * (query_kib * kQueryKibUs + record_kib() * kRecordKibUs));
  }

  double merge_us() const {
    constexpr double kClusterUs = 0.232, kInboxKibUs = 0.0669;
    constexpr double kMergeUs = 1.85, kPublishKibUs = 0.0483, kWaitUs = 0.738, kJoinKibUs = 0.0149, kTripUs = 0.197;
    if (config_.cluster > 1) return kClusterUs + record_kib() * kInboxKibUs;
    const auto joiners = static_cast<double>(ceil_div(config_.blocks, sequences_));
    const double parts = joiners + (is_even_ ? 0 : 1), lines = rows_ * static_cast<double>(ceil_div(task_.v_size, 128));
    if (parts == 1) return 0;
    const double slices =
        parts * record_kib() * kKib <= device::attention::kLoneMergeBytes ? 1 : std::min(joiners, lines);
    return kMergeUs + record_kib() * config_.blocks / task_.target.sm_count * kPublishKibUs +
           (slices > 1 ? kWaitUs : 0) + parts * record_kib() / slices * together_ * kJoinKibUs +
           std::ceil(parts / 32) * kTripUs;
  }

  const Task& task_;
  const Config& config_;
  int64_t sequences_;
  double rows_;   ///< Of a tile, that exist.
  double keys_;   ///< Of all sequences.
  int together_;  ///< The blocks on an SM.
  bool is_even_;  ///< No block has parts of two sequences, if their lengths are equal.
};

}  // namespace

double estimate_us(const Task& task, const Config& config) { return Estimate(task, config).us(); }

}  // namespace fusemm::native::attention
