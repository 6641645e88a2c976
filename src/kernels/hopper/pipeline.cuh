// The ring of stages between the loader and the consumers, and the loader itself.
#pragma once

#include "kernels/hopper/dense_feed.cuh"
#include "kernels/hopper/placement.cuh"

namespace fusemm::device {

struct RingBarriers {
  Barrier full[kMostStages];
  Barrier empty[kMostStages];
  uint8 busy_warpgroups[kMostStages];

  /// Called by one warp.
  DEVICE void init(int stages, int consumer_warps) {
    if (lane_index() >= stages) return;
    full[lane_index()].init(1);
    empty[lane_index()].init(consumer_warps);
  }
};

/// Whether a warpgroup sits out the tiles in which it has no tokens.
template <class C>
inline constexpr bool kSparesWarpgroups = C::kGroups > 0 && !C::kTransposed && C::kConsumers > 1;

/// One role's position in the ring. A stage is the right operand's tile, then the left's.
template <class C>
class Ring {
 public:
  static constexpr int kStageBytes = ceil_div(C::Right::kBytes + C::Left::kBytes, 1024) * 1024;

  DEVICE Ring(RingBarriers& barriers, char* memory, const Placement& place)
      : barriers_(barriers),
        memory_(memory),
        stages_(place.schedule.stages),
        releases_(lane_index() < place.team()),
        teammate_empty_(
            in_block(barriers.empty[0].address(), place.part * place.team() + (releases_ ? lane_index() : 0))) {
    pin(teammate_empty_);  // Or it is worked out again for every stage.
  }

  DEVICE int stage() const { return stage_; }
  DEVICE char* left_tile() const { return memory_ + stage_ * kStageBytes + C::Right::kBytes; }
  DEVICE uint32 left() const { return right() + C::Right::kBytes; }
  DEVICE uint32 right() const { return shared_address(memory_) + stage_ * kStageBytes; }
  DEVICE uint32 left_origin() const { return origin_ + C::Right::kBytes / 16; }
  DEVICE uint32 right_origin() const { return origin_; }
  DEVICE Barrier& full() const { return barriers_.full[stage_]; }

  /// The loader says, with a job's first stage, how many of the tile's left rows exist.
  DEVICE void announce_tokens(int tokens) const {
    barriers_.busy_warpgroups[stage_] = least(ceil_div(greatest(tokens, 0), kBlockRows), C::kConsumers);
  }

  DEVICE bool has_tokens_for(int warpgroup) const {
    wait_until_full();
    return warpgroup < __shfl_sync(kAllLanes, barriers_.busy_warpgroups[stage_], 0);
  }

  DEVICE void wait_until_full() const { full().wait(phase_); }
  DEVICE bool is_full() const { return full().is_complete(phase_); }
  DEVICE void wait_until_empty() const { barriers_.empty[stage_].wait(phase_ ^ 1); }

  /// Called by a whole warp that is done with a stage.
  DEVICE void release(int stage) const {
    if (releases_) arrive_at(teammate_empty_ + stage * sizeof(Barrier));
  }

  DEVICE void advance() {
    origin_ += kStageBytes / 16;
    if (++stage_ == stages_) {
      stage_ = 0;
      origin_ = origin_of(shared_address(memory_));
      phase_ ^= 1;
    }
  }

 private:
  RingBarriers& barriers_;
  char* memory_;
  int stages_;
  bool releases_;  ///< Lane i tells teammate i.
  uint32 teammate_empty_;
  int stage_ = 0;
  uint32 phase_ = 0;
  uint32 origin_ = origin_of(shared_address(memory_));
};

template <class C>
struct OperandMaps {
  typename C::Left::Maps left;
  typename C::Right::Maps right;
};

/// One operand as the loader sees it.
template <class Feed>
struct Supply {
  const typename Feed::Maps& maps;
  const Source& source;
  Sharing sharing;

  DEVICE void load(uint32 tile, Barrier& full, const Work& work, int row, int step) const {
    const uint64 policy = work.rereads_weights ? kEvictNormal : source.cache_policy;
    Feed::for_each_box(maps, source, sharing, work.batch * source.batch_step, row, work.first_step + step,
                       [&](int offset, const TensorMap& map, Corner corner) {
                         load_box(tile + offset, map, corner, full, policy, sharing);
                       });
  }

  DEVICE void prefetch(const Work& work, int row, int step) const {
    Feed::for_each_box(
        maps, source, sharing, work.batch * source.batch_step, row, work.first_step + step,
        [&](int, const TensorMap& map, Corner corner) { prefetch_box(map, corner, source.cache_policy); });
  }
};

/// The loader's whole life, in one thread: it feeds the ring with every job of this block.
template <class C>
DEVICE void load_operands(const OperandMaps<C>& maps, const typename C::Jobs& jobs, Ring<C> ring) {
  const Placement& place = jobs.place;
  const Schedule& s = place.schedule;
  const Supply<typename C::Left> left{maps.left, s.left, place.left_sharing()};
  const Supply<typename C::Right> right{maps.right, s.right, place.right_sharing()};
  Work work = C::kGroups > 0 ? Work{} : jobs.work(cluster_index());
  const auto stage_bytes = [&] {
    return s.stage_bytes - C::Left::missing_bytes(s.left, work.left) - C::Right::missing_bytes(s.right, work.right);
  };
  const auto load = [&](const Ring<C>& into, int step, bool load_left, bool load_right) {
    if (load_left) left.load(into.left(), into.full(), work, work.left, step);
    if (load_right) right.load(into.right(), into.full(), work, work.right, step);
  };

  // Weights fill the ring while the kernel before still runs. Activations join them once it has finished.
  // With groups, that kernel decides which weights.
  const int head = least(s.stages, work.steps);
  Ring<C> early = ring;
  ROLLED
  for (int step = 0; step < head; ++step, early.advance()) {
    early.full().arrive_expecting(stage_bytes());
    load(early, step, s.left.immutable, s.right.immutable);
  }
  wait_for_previous_kernel();
  ROLLED
  for (int step = 0; step < head; ++step, ring.advance()) load(ring, step, !s.left.immutable, !s.right.immutable);
  if constexpr (C::kTransposed && C::kGroups == 0) {
    ROLLED
    for (int step = head; step < least(head + s.prefetch_steps, work.steps); ++step)
      left.prefetch(work, work.left, step);
  }
  if (work.steps - head < s.handover_steps) allow_next_kernel();

  int step = head;
  ROLLED
  for (uint32 job = jobs.first(); job < jobs.count(); job += jobs.stride(), step = 0) {
    ROLLED
    for (work = jobs.work(job); step < work.steps; ++step, ring.advance()) {
      ring.wait_until_empty();
      if (work.steps - step == s.handover_steps) allow_next_kernel();
      if (kSparesWarpgroups<C> && step == 0) ring.announce_tokens(work.token_end - work.left);
      ring.full().arrive_expecting(stage_bytes());
      load(ring, step, true, true);
    }
  }

  // Our barriers must outlive the teammates' last releases.
  if (place.team() > 1) {
    ROLLED
    for (int stage = 0; stage < s.stages; ++stage, ring.advance()) ring.wait_until_empty();
  }
}

}  // namespace fusemm::device
