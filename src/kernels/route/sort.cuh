// A stable counting sort of the tokens' choices by expert, into the tables of host/routing.h. Every block counts all
// the choices and then places its own share, so none waits for another. Atomics only count, and so cannot change a
// result.
//
// The generated struct S provides Arguments, kK, kExperts, kInFlight (the loads of a thread at a time), kIsFlat
// (whether all choices can be read as one row), index(p, row, column) and put(p, column, value).
#pragma once

#include "kernels/common/math.cuh"
#include "kernels/common/memory.cuh"
#include "kernels/route/shares.cuh"

namespace fusemm::device {

template <class S>
class SortStage {
 public:
  static DEVICE void run(const typename S::Arguments& p, uint32 block, uint32 blocks) {
    const SortStage sort(p);
    if (sort.choices_ <= 32) return sort.compare_all();
    const uint32 share = ceil_div(ceil_div(sort.choices_, blocks), 32U) * 32;
    __shared__ Counters counters;
    ROLLED
    for (uint32 first_key = 0; first_key <= S::kExperts; first_key += kKeys) {
      sort.count(counters, first_key, block * share);
      if (warp_index() == kWarps - 1) sort.add_up(counters, first_key, /*writes_counts=*/block == 0);
      sort.place(counters, first_key, block * share, least((block + 1) * share, sort.choices_));
      if (kKeys <= S::kExperts) __syncthreads();
    }
  }

 private:
  /// A dropped choice has the key after the last expert's. So many keys are sorted in one pass.
  static constexpr uint32 kKeys = least(S::kExperts + 1, 1056), kNoKey = ~0U;
  static constexpr int kWarps = kRouteThreads / 32;

  struct Counters {
    Words<kWarps> tallies[kKeys];  ///< A byte for each warp: its choices of that key in the present round.
    uint32 next_row[kKeys];        ///< At first, the choices before the block's own.
    uint32 later[kKeys];           ///< All the others.
    uint32 placed;                 ///< By the passes before.
  };

  DEVICE explicit SortStage(const typename S::Arguments& p) : p_(p), choices_(p.rows * S::kK) {}

  DEVICE uint32 key_of(uint32 choice) const {
    if (choice >= choices_) return kNoKey;
    const auto index = S::kIsFlat ? S::index(p_, 0, choice) : S::index(p_, choice / S::kK, choice % S::kK);
    return least<decltype(as_unsigned(index))>(index, S::kExperts);
  }

  DEVICE void write(uint32 choice, uint32 key, uint32 row) const {
    S::put(p_, S::kExperts + row, choice / S::kK);
    S::put(p_, S::kExperts + choices_ + choice, key == S::kExperts ? -1 : static_cast<int>(row));
    S::put(p_, S::kExperts + 2 * choices_ + row, choice);
  }

  /// Every warp holds all the keys, so no thread meets another.
  DEVICE void compare_all() const {
    // The first warps may still be at the stage before.
    const uint32 thread = threadIdx.x ^ (kRouteThreads - 32);
    if (thread - lane_index() >= S::kExperts + 32) return;
    const uint32 key = key_of(lane_index());
    const auto count_where = [&](auto holds) {
      uint32 count = 0;
      ROLLED
      for (int first = 0; first < choices_; first += 8) {
        UNROLL
        for (int i = 0; i < 8; ++i) count += holds(__shfl_sync(kAllLanes, key, first + i), first + i);
      }
      return count;
    };
    if (thread < 32) {
      const uint32 row =
          count_where([&](uint32 other, int i) { return other < key || (other == key && i < lane_index()); });
      if (key != kNoKey) write(lane_index(), key, row);
      return;
    }
    ROLLED
    for (uint32 expert = thread - 32; expert - lane_index() < S::kExperts; expert += kRouteThreads - 32) {
      const uint32 count = count_where([&](uint32 other, int) { return other == expert; });
      if (expert < S::kExperts) S::put(p_, expert, count);
    }
  }

  DEVICE void count(Counters& counters, uint32 first_key, uint32 begin) const {
    for (uint32 i = threadIdx.x; i < kKeys; i += kRouteThreads) {
      counters.next_row[i] = counters.later[i] = 0;
      counters.tallies[i] = {};
    }
    __syncthreads();
    ROLLED
    for (uint32 first = threadIdx.x; first < choices_; first += S::kInFlight * kRouteThreads) {
      uint32 keys[S::kInFlight];
      UNROLL
      for (int i = 0; i < S::kInFlight; ++i) keys[i] = key_of(first + i * kRouteThreads) - first_key;
      UNROLL
      for (int i = 0; i < S::kInFlight; ++i) {
        if (keys[i] < kKeys)
          atomicAdd((first + i * kRouteThreads < begin ? counters.next_row : counters.later) + keys[i], 1);
      }
    }
    __syncthreads();
  }

  /// Called by one warp. It turns `next_row` into what its name says.
  DEVICE void add_up(Counters& counters, uint32 first_key, bool writes_counts) const {
    constexpr uint32 kEach = ceil_div(kKeys, 32U);
    const uint32 first = lane_index() * kEach;
    const auto total_of = [&](uint32 i) { return i < kKeys ? counters.next_row[i] + counters.later[i] : 0; };
    uint32 sum = 0;
    UNROLL
    for (uint32 i = 0; i < kEach; ++i) sum += total_of(first + i);
    uint32 row = (first_key == 0 ? 0 : counters.placed) + sum_below(sum, choices_);
    __syncwarp();
    UNROLL
    for (uint32 i = 0; i < kEach; ++i) {
      const uint32 total = total_of(first + i), key = first_key + first + i;
      if (first + i < kKeys) counters.next_row[first + i] += row;
      if (writes_counts && first + i < kKeys && key < S::kExperts) S::put(p_, key, total);
      row += total;
    }
    if (lane_index() == 31) counters.placed = row;
  }

  /// The lanes that have the same key, which is at most kKeys. `match.any` takes as long as there are different ones.
  static DEVICE uint32 peers_of(uint32 key) {
    uint32 peers = kAllLanes;
    UNROLL
    for (uint32 bit = 1; bit <= kKeys; bit *= 2) {
      const uint32 with_bit = __ballot_sync(kAllLanes, key & bit);
      peers &= key & bit ? with_bit : ~with_bit;
    }
    return peers;
  }

  static DEVICE uint32 of_lower_warps(const Words<kWarps>& tallies) {
    uint32 sum = 0;
    UNROLL
    for (int i = 0; i < kWarps / 4; ++i) {
      const uint32 lower = greatest<int>(threadIdx.x / 32 - 4 * i, 0);
      sum = __dp4a(tallies.word[i], __funnelshift_lc(0x01010101U, 0U, 8 * lower), sum);
    }
    return sum;
  }

  /// In rounds of a choice for each thread. It comes after those of its key in earlier rounds, warps and lanes.
  DEVICE void place(Counters& counters, uint32 first_key, uint32 begin, uint32 end) const {
    ROLLED
    for (uint32 first = begin; first < end; first += kRouteThreads) {
      const uint32 choice = first + threadIdx.x, key = choice < end ? least(key_of(choice) - first_key, kKeys) : kKeys;
      const uint32 peers = peers_of(key), below = __popc(peers & ((1U << lane_index()) - 1));
      const bool leads = key < kKeys && below == 0;
      uint8* const tally = reinterpret_cast<uint8*>(counters.tallies + key) + threadIdx.x / 32;
      if (leads) *tally = __popc(peers);
      __syncthreads();
      if (key < kKeys)
        write(choice, first_key + key, counters.next_row[key] + of_lower_warps(counters.tallies[key]) + below);
      if (first + kRouteThreads >= end) break;
      __syncthreads();
      if (leads) {
        atomicAdd(counters.next_row + key, __popc(peers));
        *tally = 0;
      }
      __syncwarp();
    }
  }

  const typename S::Arguments& p_;
  const uint32 choices_;
};

}  // namespace fusemm::device
