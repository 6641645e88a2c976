// Has the copy engine fill the ring.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"

namespace fusemm::device {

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

/// Feeds the ring with every job of this block. Weights fill it while the kernel before still runs, and activations
/// join them once that has finished. With groups, that kernel decides which weights.
template <class C>
class Loader {
 public:
  DEVICE Loader(const OperandMaps<C>& maps, const typename C::Jobs& jobs, const Work& first)
      : jobs_(jobs),
        s_(jobs.place.schedule),
        left_{maps.left, s_.left, jobs.place.left_sharing()},
        right_{maps.right, s_.right, jobs.place.right_sharing()},
        work_(first),
        head_(least(s_.stages, work_.steps)) {}

  /// Called by one thread. Another, with the same first job, may call `run` and overtake it: a stage is not full before
  /// the arrival here, whichever bytes come first.
  DEVICE void fill_early(Ring<C> ring) const {
    ROLLED
    for (int step = 0; step < head_; ++step, ring.advance()) {
      ring.full().arrive_expecting(stage_bytes());
      load(ring, step, s_.left.immutable, s_.right.immutable);
    }
  }

  DEVICE void run(Ring<C> ring) {
    wait_for_previous_kernel();
    ROLLED
    for (int step = 0; step < head_; ++step, ring.advance()) {
      load(ring, step, !s_.left.immutable, !s_.right.immutable);
    }
    if constexpr (C::kTransposed && C::kGroups == 0) {
      ROLLED
      for (int step = head_; step < least(head_ + s_.prefetch_steps, work_.steps); ++step)
        left_.prefetch(work_, work_.left, step);
    }
    if (work_.steps - head_ < s_.handover_steps) allow_next_kernel();

    int step = head_;
    ROLLED
    for (uint32 job = jobs_.first(); job < jobs_.count(); job += jobs_.stride(), step = 0) {
      ROLLED
      for (work_ = jobs_.work(job); step < work_.steps; ++step, ring.advance()) {
        ring.wait_until_empty();
        if (work_.steps - step == s_.handover_steps) allow_next_kernel();
        if (kSparesWarpgroups<C> && step == 0) ring.announce_tokens(work_.token_end - work_.left);
        ring.full().arrive_expecting(stage_bytes());
        load(ring, step, true, true);
      }
    }

    // Our barriers must outlive the teammates' last releases.
    if (jobs_.place.team() > 1) {
      ROLLED
      for (int stage = 0; stage < s_.stages; ++stage, ring.advance()) ring.wait_until_empty();
    }
  }

 private:
  DEVICE int stage_bytes() const {
    return s_.stage_bytes - C::Left::missing_bytes(s_.left, work_.left) -
           C::Right::missing_bytes(s_.right, work_.right);
  }

  DEVICE void load(const Ring<C>& into, int step, bool load_left, bool load_right) const {
    if (load_left) left_.load(into.left(), into.full(), work_, work_.left, step);
    if (load_right) right_.load(into.right(), into.full(), work_, work_.right, step);
  }

  const typename C::Jobs& jobs_;
  const Schedule& s_;
  const Supply<typename C::Left> left_;
  const Supply<typename C::Right> right_;
  Work work_;
  const int head_;  ///< The steps of the first job that the ring holds at once.
};

}  // namespace fusemm::device
