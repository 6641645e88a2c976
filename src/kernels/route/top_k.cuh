// The places of each row's k largest scores. A warp takes a row: each lane sorts the best of its own columns, and the
// warp merges those lists.
//
// The generated struct S provides Arguments, kK, kColumns, score(p, row, column) and put(p, row, column, index).
#pragma once

#include "kernels/common/maxima.cuh"
#include "kernels/route/shares.cuh"

namespace fusemm::device {

template <class S>
class TopKStage {
 public:
  static DEVICE void run(const typename S::Arguments& p, uint32 block, uint32 blocks) {
    constexpr int kWarps = kRouteThreads / 32;
    ROLLED
    for (int64 row = block * kWarps + warp_index(); row < p.rows; row += blocks * kWarps) {
      uint64 last = ~0ULL;
      ROLLED
      for (int done = 0; done < S::kK; done += kPicks) {
        uint64 list[kListed] = {};
        collect(list, p, row, last);
        ROLLED
        for (int pick = done; pick < least(done + kPicks, S::kK); ++pick) {
          last = pop_best(list);
          if (lane_index() == 0) S::put(p, row, pick, ~static_cast<uint32>(last));
        }
      }
    }
  }

 private:
  static constexpr int kEach = (S::kColumns - 1) / 32 + 1;
  static constexpr int kListed = least(least(S::kK, kEach), 16);
  /// What one pass over the row settles. All the best may be one lane's.
  static constexpr int kPicks = kListed == kEach ? S::kK : kListed;

  static DEVICE uint32 rank_of(float score) { return ordered_key(score == 0 ? 0.0f : score); }
  static DEVICE uint32 rank_of(int score) { return score ^ 0x80000000; }

  /// Lists the lane's best keys under `bound`. A key has the score's rank above the column counted down, and 0 is none.
  static DEVICE void collect(uint64 (&list)[kListed], const typename S::Arguments& p, int64 row, uint64 bound) {
    constexpr int kInFlight = least(kEach, 8);
    ROLLED
    for (uint32 first = lane_index(); first < uint32{kEach} * 32; first += 32 * kInFlight) {
      uint32 ranks[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i)
        ranks[i] = rank_of(S::score(p, row, least<uint32>(first + 32 * i, S::kColumns - 1)));
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const uint32 column = first + 32 * i;
        uint64 key = uint64{ranks[i]} << 32 | ~column;
        if (column >= S::kColumns || (kPicks < S::kK && key >= bound)) key = 0;
        if (kEach > 32 && key < list[kListed - 1]) continue;
        UNROLL
        for (uint64& listed : list) {
          const uint64 lesser = least(listed, key);
          listed = greatest(listed, key);
          key = lesser;
        }
      }
    }
  }

  static DEVICE uint64 pop_best(uint64 (&list)[kListed]) {
    const uint32 own = list[0] >> 32, rank = __reduce_max_sync(kAllLanes, own);
    const uint64 best = uint64{rank} << 32 | __reduce_max_sync(kAllLanes, own == rank ? uint32(list[0]) : 0);
    if (list[0] != best) return best;
    UNROLL
    for (int i = 0; i < kListed; ++i) list[i] = i + 1 < kListed ? list[i + 1] : 0;
    return best;
  }
};

}  // namespace fusemm::device
