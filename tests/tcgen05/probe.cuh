// A kernel that computes D = A B twice through the layer, and makes one mistake if it is asked to. The host includes
// this file for `Job`.
#pragma once

namespace fusemm::tcgen05_test {

enum class Mistake {
  kNone,
  kForeignLanes,
  kDifferentAddresses,
  kPartialWarp,
  kNoWaitForStores,
  kNoSyncAfterStores,
  kOverlappingProducts,
  kNoCommit,
  kNoWaitForCommit,
  kStaleParity,
  kSecondCommit,
  kNoSyncAfterLoads,
  kNoSyncBeforeDeallocation,
  kNoDeallocation,
};

inline constexpr unsigned kDepth = 32, kImageBytes = 32 << 10, kColumnOfA = 128;

struct Operand {
  unsigned long long descriptor;  ///< Its start counts from that of the image.
  unsigned step;                  ///< From one product's descriptor to the next one's.
};

struct Job {
  Mistake mistake;
  unsigned columns, m, n, lane, instruction;
  Operand a, b;
  const unsigned* image;   ///< Of shared memory.
  const unsigned* a_rows;  ///< For tensor memory, or null if A is in the image.
  unsigned* d_rows;        ///< A D for each block, negated if its index has an odd number of ones.
};

}  // namespace fusemm::tcgen05_test

#ifdef __CUDACC__

#define FUSEMM_MODEL_PATIENCE 1'000'000'000
#include "kernels/common/tcgen05.cuh"

namespace fusemm::tcgen05_test {

using namespace device;

struct Shared {
  uint32 image[kImageBytes / 4];
  Barrier barrier;
  uint32 address;
};

/// The probe's own __syncthreads order nothing in tensor memory. They decide which side of a race comes second, and so
/// the message.
template <int Lanes>
class Probe {
 public:
  DEVICE explicit Probe(const Job& job) : job_(job) {}

  DEVICE void run() {
    for (uint32 i = threadIdx.x; i < kImageBytes / 4; i += 128) shared_.image[i] = job_.image[i];
    if (threadIdx.x == 0) shared_.barrier.init(1);
    if (warp_ == 0) {
      tcgen05::allocate(shared_.address, job_.columns);
      tcgen05::stop_allocating();
    }
    tcgen05::sync_block();
    if (job_.a_rows != nullptr) store_a();
    for (uint32 round = 0; round < 2; ++round) {
      if (warp_ == 0 && is_elected()) multiply();
      wait(round);
      load_d();
      sync_unless(round == 0 ? Mistake::kNoSyncAfterLoads : Mistake::kNoSyncBeforeDeallocation);
    }
    if (warp_ == 0 && !makes(Mistake::kNoDeallocation)) tcgen05::deallocate(shared_.address, job_.columns);
  }

 private:
  static constexpr uint32 kWords = Lanes / 2;  ///< A thread's, of 16 columns.

  DEVICE bool makes(Mistake mistake) const { return job_.mistake == mistake; }
  DEVICE void sync_unless(Mistake mistake) const { makes(mistake) ? __syncthreads() : tcgen05::sync_block(); }
  DEVICE uint32 origin() const { return shared_.address + (job_.lane << 16); }
  DEVICE uint32 quarter() const { return origin() + (32 * warp_ << 16); }
  DEVICE uint32 row() const { return warp_ * Lanes + lane_index() % Lanes; }
  DEVICE uint32 first_word() const { return lane_index() / Lanes * kWords; }

  DEVICE void store_a() {
    uint32 words[kWords];
    for (uint32 i = 0; i < kWords; ++i) words[i] = job_.a_rows[row() * kDepth / 2 + first_word() + i];
    uint32 address = (makes(Mistake::kForeignLanes) ? origin() : quarter()) + kColumnOfA;
    if (makes(Mistake::kDifferentAddresses)) address += lane_index();
    if (!makes(Mistake::kPartialWarp) || lane_index() < 16) tcgen05::store<Lanes>(address, words);
    if (!makes(Mistake::kNoWaitForStores) && !makes(Mistake::kPartialWarp)) tcgen05::wait_for_stores();
    sync_unless(Mistake::kNoSyncAfterStores);
  }

  DEVICE void multiply() {
    const uint32 instruction = job_.instruction | __popc(blockIdx.x) % 2 << 13;
    for (uint32 step = 0; step < kDepth / 16; ++step) {
      const auto described = [&](const Operand& operand) -> uint64 {
        return operand.descriptor + shared_address(shared_.image) / 16 + step * operand.step;
      };
      const uint32 d = origin() + (makes(Mistake::kOverlappingProducts) ? 8 * step : 0);
      if (job_.a_rows != nullptr) {
        tcgen05::multiply(d, origin() + kColumnOfA + 8 * step, described(job_.b), instruction, step > 0);
      } else {
        tcgen05::multiply(d, described(job_.a), described(job_.b), instruction, step > 0);
      }
    }
    if (!makes(Mistake::kNoCommit)) tcgen05::commit(shared_.barrier);
  }

  DEVICE void wait(uint32 round) {
    if (job_.mistake != Mistake::kNone) __syncthreads();
    if (makes(Mistake::kNoWaitForCommit)) return;
    tcgen05::wait_for_commit(shared_.barrier, makes(Mistake::kStaleParity) ? 0 : round);
    if (makes(Mistake::kSecondCommit) && warp_ == 0 && is_elected()) tcgen05::commit(shared_.barrier);
  }

  /// A word that was there before the wait comes out as a NaN.
  DEVICE void load_d() {
    for (uint32 column = 0; column < job_.n; column += 16) {
      uint32 words[kWords];
      tcgen05::load<Lanes>(quarter() + column, words);
      const bool is_delayed = words[0] == tcgen05::model::kPoison;
      tcgen05::wait_for_loads();
      uint32* const to = job_.d_rows + (blockIdx.x * job_.m + row()) * job_.n + column + first_word();
      for (uint32 i = 0; i < kWords; ++i) to[i] = is_delayed ? words[i] : ~0u;
    }
  }

  const Job& job_;
  Shared& shared_ = *reinterpret_cast<Shared*>(shared_memory());
  const uint32 warp_ = warp_index();
};

extern "C" __global__ void __launch_bounds__(128) probe(const Job job) {
  const tcgen05::model::Scope scope;
  pdl_trigger();
  job.m == 64 ? Probe<16>(job).run() : Probe<32>(job).run();
}

}  // namespace fusemm::tcgen05_test

#endif
