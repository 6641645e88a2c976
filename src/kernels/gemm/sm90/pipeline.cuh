// The pipeline of stages between the producer and the consumers.
#pragma once

#include "kernels/gemm/common/scheduler.cuh"
#include "kernels/gemm/sm90/dense_loader.cuh"

namespace fusemm::device {

inline constexpr int kMostSharedBytes = 227 << 10;

struct PipelineBarriers {
  /// Where tokens are reordered there are half as many stages, and the second half says when that is done.
  Barrier full[kMostStages];
  Barrier empty[kMostStages];
  uint8 busy_warpgroups[kMostStages];

  /// Called by one thread, for as many stages as could fit. A rolled loop would have a fence for each.
  template <class C>
  DEVICE void init(int consumer_warps) {
    constexpr bool kReorders = C::A::kReordersTokens;
    UNROLL
    for (int stage = 0; stage < least(kMostStages / (kReorders ? 2 : 1), kMostSharedBytes / C::kLeastStageBytes);
         ++stage) {
      full[stage].init(1 + (C::A::kIsSupplied && !kReorders ? kArrivingLanes : 0) +
                       (C::kGathers ? 32 * C::kProducerWarps : 0));
      if (kReorders) full[kMostStages / 2 + stage].init(kArrivingLanes);
      empty[stage].init(consumer_warps * kArrivingLanes);
    }
  }
};

/// Whether a warpgroup sits out the tiles in which it has no tokens.
template <class C>
inline constexpr bool kSparesWarpgroups = C::kExperts > 0 && !C::kTransposed && C::kConsumers > 1;

/// One role's position in the pipeline. A stage is B's tile, then A's.
template <class C>
class Pipeline {
 public:
  static constexpr int kStageBytes = ceil_div(C::B::kBytes + C::A::kBytes, 1024) * 1024;

  DEVICE Pipeline(PipelineBarriers& barriers, char* memory, const Schedule& schedule, const ClusterPosition& place)
      : barriers_(barriers),
        memory_(memory),
        stages_(schedule.stages),
        pitch_(C::kElastic ? schedule.stage_pitch : kStageBytes),
        releases_(lane_index() < place.multicast_blocks()),
        peer_empty_(in_block(barriers.empty[0].address(),
                             place.split_index * place.multicast_blocks() + (releases_ ? lane_index() : 0))) {
    fence_operand(peer_empty_);  // Or it is worked out again for every stage.
  }

  DEVICE int stage() const { return stage_; }
  DEVICE char* a_tile() const { return b_tile() + b_bytes(); }
  DEVICE uint32 a() const { return b() + b_bytes(); }
  /// A loop that reads its stages itself is short of instructions, so it keeps their address in a register.
  DEVICE uint32 b() const { return C::A::kInRegisters ? tile_ : shared_address(memory_) + stage_ * pitch_; }
  DEVICE uint32 a_origin() const { return origin_ + b_bytes() / 16; }
  DEVICE uint32 b_origin() const { return origin_; }
  DEVICE char* b_tile() const { return static_cast<char*>(__cvta_shared_to_generic(b())); }
  /// The barrier on which TMA's loads land, and the one for which consumers wait.
  DEVICE Barrier& landed() const { return barriers_.full[stage_]; }
  DEVICE Barrier& full() const { return barriers_.full[(C::A::kReordersTokens ? kMostStages / 2 : 0) + stage_]; }

  /// The producer says, with a tile's first stage, how many of the tile's rows of A exist.
  DEVICE void announce_tokens(int tokens) const {
    barriers_.busy_warpgroups[stage_] = least(ceil_div(greatest(tokens, 0), kWgmmaM), C::kConsumers);
  }

  DEVICE bool has_tokens_for(int warpgroup) const {
    wait_until_full();
    return warpgroup < __shfl_sync(kAllLanes, barriers_.busy_warpgroups[stage_], 0);
  }

  DEVICE void wait_until_landed() const { landed().wait(phase_); }
  DEVICE void wait_until_full() const { full().wait(phase_); }
  DEVICE bool is_full() const { return full().is_complete(phase_); }
  DEVICE void wait_until_empty() const { barriers_.empty[stage_].wait(phase_ ^ 1); }

  /// Called by a whole warp that is done with a stage.
  DEVICE void release(int stage) const {
    if constexpr (kArrivingLanes == 1) {
      if (releases_) arrive_at(peer_empty_ + stage * sizeof(Barrier));
    } else {
      const int blocks = __popc(__ballot_sync(kAllLanes, releases_));
      for (int block = 0; block < blocks; ++block)
        arrive_at(__shfl_sync(kAllLanes, peer_empty_, block) + stage * sizeof(Barrier));
    }
  }

  DEVICE void advance() {
    tile_ += pitch_;
    origin_ += pitch_ / 16;
    if (++stage_ == stages_) {
      stage_ = 0;
      tile_ = shared_address(memory_);
      origin_ = origin_of(shared_address(memory_));
      phase_ ^= 1;
    }
  }

 private:
  DEVICE uint32 b_bytes() const { return C::kElastic ? pitch_ - C::A::kBytes : C::B::kBytes; }

  PipelineBarriers& barriers_;
  char* memory_;
  int stages_;
  uint32 pitch_;
  bool releases_;  ///< Lane i tells the i-th block that shares our loads.
  uint32 peer_empty_;
  int stage_ = 0;
  uint32 phase_ = 0;
  uint32 tile_ = shared_address(memory_), origin_ = origin_of(tile_);
};

}  // namespace fusemm::device
