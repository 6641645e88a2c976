// How stream-K's partial sums get from a helper to the tile's owner. The helper's consumers write their accumulators to
// the workspace, and a spare thread counts them done. The owner's producer waits for that count, and then brings them
// in as further stages of its pipeline, so their trip from L2 is hidden like that of any operand.
#pragma once

#include "kernels/gemm/common/stream_k_scheduler.cuh"
#include "kernels/gemm/sm90/dense_mainloop.cuh"

namespace fusemm::device {

template <class C>
class PartialSums {
  static constexpr int kThreads = C::kConsumers * kWarpgroup;
  /// A line has four accumulators of every thread.
  static constexpr int kLines = C::kRepeatsM * C::kMmaN / 8, kLineBytes = kThreads * 16;
  static constexpr int kStageLines = C::kLeastStageBytes / kLineBytes;

  struct alignas(16) Quad {
    typename C::Accumulator values[4];
  };

 public:
  DEVICE PartialSums(const Schedule& schedule, const Partials& partials) : s_(schedule), partials_(partials) {}

  /// Called by a helper's consumers.
  DEVICE void send(Accumulators<C>& acc) const {
    uint4* const lines = reinterpret_cast<uint4*>(slot(0)) + threadIdx.x;
    UNROLL
    for (int line = 0; line < kLines; ++line) {
      const auto bits = [&](int i) { return reinterpret_cast<const uint32&>(accumulator(acc, line, i)); };
      if (line < used_lines()) __stcg(lines + line * kThreads, uint4{bits(0), bits(1), bits(2), bits(3)});
    }
  }

  /// Called by a thread that has seen the consumers finish the work tile. They would lose a trip to L2 by the fence.
  DEVICE void announce() const {
    if (partials_.is_sent) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals()) : "memory");
  }

  /// Called by an owner's producer thread, after the tile's last stage.
  DEVICE void load(Pipeline<C>& pipeline) const {
    if (partials_.awaited == 0) return;
    await_count(arrivals(), partials_.awaited);
    *arrivals() = 0;
    asm volatile("fence.proxy.async.global;" ::: "memory");
    ROLLED
    for (int i = 0; i < partials_.awaited; ++i) {
      ROLLED
      for (int line = 0; line < used_lines(); line += kStageLines, pipeline.advance()) {
        const int bytes = least(kStageLines, used_lines() - line) * kLineBytes;
        pipeline.wait_until_empty();
        pipeline.landed().arrive_expecting(bytes);
        // For the supplier, which has finished.
        for (int lane = 0; C::A::kIsSupplied && lane < kArrivingLanes; ++lane) pipeline.full().arrive();
        bulk_load(pipeline.b(), slot(i) + line * kLineBytes, bytes, pipeline.landed(), kEvictFirst);
      }
    }
  }

  /// Called by an owner's consumers, after the tile's last stage.
  DEVICE void add_to(Accumulators<C>& acc, Pipeline<C>& pipeline) const {
    ROLLED
    for (int i = 0; i < partials_.awaited; ++i) {
      UNROLL
      for (int first = 0; first < kLines; first += kStageLines, pipeline.advance()) {
        if (first >= used_lines()) break;
        pipeline.wait_until_full();
        UNROLL
        for (int line = first; line < least(first + kStageLines, kLines); ++line) {
          const Quad quad = reinterpret_cast<const Quad*>(pipeline.b_tile())[(line - first) * kThreads + threadIdx.x];
          UNROLL
          for (int j = 0; j < 4; ++j) accumulator(acc, line, j) += quad.values[j];
        }
        __syncwarp();
        pipeline.release(pipeline.stage());
      }
    }
  }

 private:
  static DEVICE auto& accumulator(Accumulators<C>& acc, int line, int i) {
    return acc.at(line % C::kRepeatsM, line / C::kRepeatsM * 4 + i);
  }

  DEVICE int used_lines() const { return C::kElastic ? C::kRepeatsM * s_.grid.tile_tokens / 8 : kLines; }

  /// Each block of a cluster has its own.
  DEVICE int own(int index) const { return index * s_.grid.multicast_blocks.value + cluster_rank(); }
  DEVICE char* slot(int i) const {
    return s_.partial_sums + own(partials_.first_slot + i) * (used_lines() * kLineBytes);
  }
  DEVICE uint32* arrivals() const { return s_.arrivals + own(partials_.tile); }

  const Schedule& s_;
  const Partials partials_;
};

}  // namespace fusemm::device
