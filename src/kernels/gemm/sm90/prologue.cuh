// The prologue of `streamed`. Its consumer warps run it, and the others wait at a barrier or prefetch weights.
#pragma once

#include "kernels/common/barrier.cuh"
#include "kernels/gemm/common/prologue.cuh"
#include "kernels/gemm/sm90/schedule.cuh"

namespace fusemm::device {

template <class P>
class PrologueRunner {
 public:
  static constexpr bool kExists = true;

  /// It takes the kPrologueBytes before `end`.
  DEVICE PrologueRunner(const typename P::Arguments& arguments, const Schedule& schedule, char* end)
      : worker_(arguments, schedule.prologue),
        schedule_(schedule),
        shared_(*reinterpret_cast<Shared*>(end - kPrologueBytes)) {}

  DEVICE void init() const { shared_.ready.init(1); }

  /// Called by the block's first P::kThreads threads, after their PDL wait.
  DEVICE void run() const {
    worker_.run(blockIdx.x, shared_.exchange, [&] { shared_.ready.arrive(); });
  }

  /// Keeps the memory busy meanwhile, by calling `prefetch(step)` for these steps until the results are there. The
  /// calls are spread out: in a burst, the few loads that everyone waits for would queue behind all the weights.
  DEVICE void overlap(int step, int end, auto prefetch) const {
    constexpr int kTurns = 8;
    const auto now = [] { return static_cast<uint32>(clock64()); };
    uint32 due = now() + blockIdx.x % kTurns * schedule_.prefetch_cycles / kTurns;
    ROLLED
    while (step < end && !shared_.ready.is_complete(0)) {
      if (static_cast<int>(now() - due) < 0) {
        __nanosleep(40);
      } else {
        prefetch(step++);
        due += schedule_.prefetch_cycles;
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
    worker_.leave(gridDim.x);
  }

 private:
  struct Shared {
    Barrier ready;
    typename PrologueWorker<P>::Exchange exchange;
  };
  static_assert(sizeof(Shared) <= kPrologueBytes);

  const PrologueWorker<P> worker_;
  const Schedule& schedule_;
  Shared& shared_;
};

}  // namespace fusemm::device
