// The producer, which fills the pipeline with TMA loads, and gathers the tokens of experts.
#pragma once

#include "kernels/gemm/sm90/gather.cuh"
#include "kernels/gemm/sm90/partial_sums.cuh"

namespace fusemm::device {

template <class C>
struct OperandMaps {
  typename C::A::Maps a;
  typename C::B::Maps b;
};

/// Stands in for a PrologueRunner (prologue.cuh).
struct NoPrologue {
  static constexpr bool kExists = false;

  DEVICE void init() const {}
  DEVICE void run() const {}
  DEVICE void overlap(int, int, auto) const {}
  DEVICE void wait() const {}
  DEVICE void leave() const {}
};

/// One operand as the producer sees it.
template <class Loader>
struct OperandCopier {
  const typename Loader::Maps& maps;
  const OperandParams& params;
  Multicast multicast;

  /// With small stages this thread barely keeps up, so it branches once for all the boxes.
  template <bool MayMulticast>
  DEVICE void load(uint32 tile, Barrier& full, const Work& work, int row, int step) const {
    const uint64 policy = work.tile.rereads_weights ? kEvictNormal : params.cache_policy;
    const auto load_boxes = [&](auto... shared) {
      Loader::for_each_box(maps, params, multicast, work.tile.batch * params.batch_step, row, work.k_begin + step,
                           [&](int offset, const TensorMap& map, TmaCoordinates at) {
                             tma_load(tile + offset, map, at, full, policy, shared...);
                           });
    };
    if (MayMulticast && multicast.ranks != 0) return load_boxes(multicast);
    load_boxes();
  }

  DEVICE void prefetch(const Work& work, int row, int step) const {
    Loader::for_each_box(
        maps, params, multicast, work.tile.batch * params.batch_step, row, work.k_begin + step,
        [&](int, const TensorMap& map, TmaCoordinates at) { tma_prefetch(map, at, params.cache_policy); });
  }
};

/// Fills the pipeline for every tile of this block. Weights go in while the kernel before still runs, and activations
/// join them once that has finished. With experts, that kernel decides which weights.
template <class C>
class Producer {
 public:
  DEVICE Producer(const OperandMaps<C>& maps, const Schedule& schedule, const typename C::Scheduler& scheduler,
                  const Work& first)
      : scheduler_(scheduler),
        s_(schedule),
        a_{maps.a, s_.a, a_multicast(scheduler.place)},
        b_{maps.b, s_.b, b_multicast(scheduler.place)},
        work_(first),
        head_(least(s_.stages, work_.k_steps())) {}

  /// Called by one thread. Another, with the same first tile, may call `run` and overtake it: a stage is not full
  /// before the arrival here, whichever bytes come first.
  DEVICE void fill_early(Pipeline<C> pipeline) const {
    ROLLED
    for (int step = 0; step < head_; ++step, pipeline.advance()) {
      pipeline.landed().arrive_expecting(stage_bytes());
      load(pipeline, step, s_.a.immutable, s_.b.immutable);
      // The caller's weights may not be read yet. But L2 is coherent, so they may be on their way.
      if (C::A::kInRegisters && !s_.a.immutable) a_.prefetch(work_, work_.tile.a_row, step);
    }
  }

  /// Called by C::kProducerWarps whole warps, numbered by `warp`.
  template <class Prologue>
  DEVICE void run(const Pipeline<C>& pipeline, const auto& arguments, int warp, const Prologue& prologue) {
    if constexpr (C::kGathers) {
      run_gathering(pipeline, arguments, warp);
    } else if (is_elected()) {
      run_alone(pipeline, prologue);
    }
  }

 private:
  template <class Prologue>
  DEVICE void run_alone(Pipeline<C> pipeline, const Prologue& prologue) {
    const int prefetch_end = least(head_ + s_.prefetch_steps, work_.k_steps());
    const auto prefetch = [&](int step) { a_.prefetch(work_, work_.tile.a_row, step); };
    pdl_wait();
    prologue.overlap(head_, prefetch_end, prefetch);
    prologue.wait();
    ROLLED
    for (int step = 0; step < head_; ++step, pipeline.advance()) {
      load(pipeline, step, !s_.a.immutable, !s_.b.immutable);
    }
    if constexpr (C::kTransposed && C::kExperts == 0 && !Prologue::kExists) {
      ROLLED
      for (int step = head_; step < prefetch_end; ++step) prefetch(step);
    }
    if (work_.k_steps() - head_ < s_.pdl_trigger_steps) pdl_trigger();

    int step = head_;
    ROLLED
    for (uint32 index = scheduler_.first(); index < scheduler_.count(); index += scheduler_.stride(), step = 0) {
      ROLLED
      for (work_ = scheduler_.work(index); step < work_.k_steps(); ++step, pipeline.advance()) {
        pipeline.wait_until_empty();
        if (C::kSplitsK && work_.k_steps() - step == s_.pdl_trigger_steps) pdl_trigger();
        fill(pipeline, step);
      }
      if constexpr (C::kStreamK) PartialSums<C>(s_, scheduler_.partials(index)).load(pipeline);
    }
    await_peers(pipeline);
  }

  DEVICE void run_gathering(Pipeline<C> pipeline, const auto& arguments, int warp) {
    pdl_wait();
    ROLLED
    for (uint32 index = scheduler_.first(); index < scheduler_.count(); index += scheduler_.stride()) {
      work_ = scheduler_.work(index);
      const TokenGather<C> tokens(arguments, work_.tile, warp);
      ROLLED
      for (int step = 0; step < work_.k_steps(); ++step, pipeline.advance()) {
        pipeline.wait_until_empty();
        if (warp == C::kProducerWarps - 1 && is_elected()) fill(pipeline, step);  // It has the fewest rows.
        __syncwarp();
        tokens.load(arguments, pipeline, work_.k_begin + step);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    await_peers(pipeline);
  }

  DEVICE void fill(const Pipeline<C>& pipeline, int step) const {
    if (kSparesWarpgroups<C> && step == 0) pipeline.announce_tokens(work_.tile.token_end - work_.tile.a_row);
    pipeline.landed().arrive_expecting(stage_bytes());
    load(pipeline, step, true, true);
  }

  /// Our barriers must outlive the other blocks' last releases.
  DEVICE void await_peers(Pipeline<C>& pipeline) const {
    if (scheduler_.place.multicast_blocks() == 1) return;
    ROLLED
    for (int stage = 0; stage < s_.stages; ++stage, pipeline.advance()) pipeline.wait_until_empty();
  }

  static DEVICE Multicast multicast(const OperandParams& params, int index, int first_rank) {
    return {index * params.block_lines,
            static_cast<uint16>(params.multicast_mask <= 1 ? 0 : params.multicast_mask << first_rank)};
  }

  DEVICE Multicast a_multicast(const ClusterPosition& at) const {
    return multicast(s_.a, at.n, at.split_index * at.multicast_blocks() + at.m);
  }
  DEVICE Multicast b_multicast(const ClusterPosition& at) const { return multicast(s_.b, at.m, cluster_rank() - at.m); }

  DEVICE int stage_bytes() const {
    return s_.stage_bytes - C::A::missing_bytes(s_.a, work_.tile.a_row) - C::B::missing_bytes(s_.b, work_.tile.b_row);
  }

  DEVICE void load(const Pipeline<C>& into, int step, bool load_a, bool load_b) const {
    if (load_a) a_.template load<!C::A::kInRegisters>(into.a(), into.landed(), work_, work_.tile.a_row, step);
    if (load_b) b_.template load<true>(into.b(), into.landed(), work_, work_.tile.b_row, step);
  }

  const typename C::Scheduler& scheduler_;
  const Schedule& s_;
  const OperandCopier<typename C::A> a_;
  const OperandCopier<typename C::B> b_;
  Work work_;
  const int head_;  ///< The steps of the first tile that the pipeline holds at once.
};

}  // namespace fusemm::device
