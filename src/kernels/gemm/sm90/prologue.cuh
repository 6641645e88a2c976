// A matmul's prologue: a map over its few tokens, such as a norm and a quantization. The consumer warps of the first
// blocks share it out and write to global memory, while every block's weights are already on their way.
//
// The generated struct P (backends/native/map/generate.h) provides Arguments, kThreads, and tile(), which does one
// tile. Its state is two counters: the blocks that have done their share, and those that no longer look at the first.
#pragma once

#include "kernels/common/barrier.cuh"
#include "kernels/gemm/sm90/schedule.cuh"
#include "kernels/map/kernel.cuh"

namespace fusemm::device {

template <class P>
class PrologueRunner {
 public:
  static constexpr bool kExists = true;

  /// It takes the kPrologueBytes before `end`.
  DEVICE PrologueRunner(const typename P::Arguments& arguments, const PrologueParams& params, char* end)
      : arguments_(arguments), params_(params), shared_(*reinterpret_cast<Shared*>(end - kPrologueBytes)) {}

  DEVICE void init() const { shared_.ready.init(1); }

  /// Called by the block's first P::kThreads threads, after their PDL wait.
  DEVICE void run() const {
    uint32 first = blockIdx.x < params_.workers ? blockIdx.x : params_.tiles, stride = params_.workers;
    // A GPU that others share may have no place for a worker until we leave ours. Then we do it all ourselves.
    ROLLED
    for (bool is_alone = false;; is_alone = true, first = 0, stride = 1) {
      ROLLED
      for (uint32 tile = first; tile < params_.tiles; tile += stride) P::tile(arguments_, tile, shared_.exchange);
      if (first < params_.tiles) sync_threads(kMapBarrier, P::kThreads);
      bool is_ready = is_alone;
      if (threadIdx.x == 0) {
        if (is_alone) __threadfence();
        if (!is_alone) is_ready = await_workers(first < params_.tiles);
        if (is_ready) shared_.ready.arrive();
      }
      if (any_of_threads(is_ready, kMapBarrier, P::kThreads)) return;
    }
  }

  /// Keeps the memory busy meanwhile, by calling `prefetch(step)` for these steps until the results are there. The
  /// calls are spread out: in a burst, the few loads that everyone waits for would queue behind all the weights.
  DEVICE void overlap(int step, int end, auto prefetch) const {
    constexpr int kTurns = 8;
    const auto now = [] { return static_cast<uint32>(clock64()); };
    uint32 due = now() + blockIdx.x % kTurns * params_.prefetch_cycles / kTurns;
    ROLLED
    while (step < end && !shared_.ready.is_complete(0)) {
      if (static_cast<int>(now() - due) < 0) {
        __nanosleep(40);
      } else {
        prefetch(step++);
        due += params_.prefetch_cycles;
      }
    }
  }

  /// Returns once the results can be read, by TMA too.
  DEVICE void wait() const {
    shared_.ready.wait(0);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  /// Called by one thread of each block.
  DEVICE void leave() const {
    shared_.ready.wait(0);
    if (is_last_of(arguments_.state + 1, gridDim.x)) arguments_.state[0] = 0;
  }

 private:
  struct Shared {
    Barrier ready;
    GivenExchange<kPrologueBytes - 16> exchange;
  };
  static_assert(sizeof(Shared) <= kPrologueBytes);

  DEVICE bool await_workers(bool is_one) const {
    constexpr int kPatience = 200;  // Trips to L2, of about half a microsecond.
    if (is_one) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arguments_.state) : "memory");
    ROLLED
    for (int trip = 0; trip < kPatience; ++trip) {
      uint32 done;
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(done) : "l"(arguments_.state) : "memory");
      if (done == params_.workers) return true;
    }
    return false;
  }

  const typename P::Arguments& arguments_;
  const PrologueParams& params_;
  Shared& shared_;
};

}  // namespace fusemm::device
