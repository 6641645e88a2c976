// The places of each row's k largest scores. A warp takes a row: each lane sorts the best of its own run of columns,
// and the warp merges those lists. With few tokens one SM does every row, so each instruction counts.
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
      Entry last{~0U, -1};
      ROLLED
      for (int done = 0; done < S::kK; done += kPicks) {
        Entry list[kListed];
        collect(list, p, row, last);
        UNROLL
        for (int pick = 0; pick < kPicks; ++pick) {
          last = pop_best(list, [&](int column) {
            if (S::kK % kPicks == 0 || done + pick < S::kK) S::put(p, row, done + pick, column);
          });
        }
      }
    }
  }

 private:
  struct Entry {
    uint32 rank = 0;
    int column = -1;  ///< Negative if there is none.
  };

  static constexpr int kEach = (S::kColumns - 1) / 32 + 1;
  /// What one pass over the row settles. All of them may be one lane's.
  static constexpr int kPicks = least(S::kK, 16), kListed = least(kPicks, kEach);

  static DEVICE uint32 rank_of(float score) { return ordered_key(score == 0 ? 0.0f : score); }
  static DEVICE uint32 rank_of(int score) { return score ^ 0x80000000; }

  /// Lists the lane's best entries among those that come after `last`.
  static DEVICE void collect(Entry (&list)[kListed], const typename S::Arguments& p, int64 row, Entry last) {
    constexpr int kInFlight = least(kEach, 8);
    constexpr bool kIsWhole = S::kColumns % 32 == 0 && kEach % kInFlight == 0;
    ROLLED
    for (int first = 0; first < kEach; first += kInFlight) {
      const uint32 start = lane_index() * uint32{kEach} + first;
      uint32 ranks[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i)
        ranks[i] = rank_of(S::score(p, row, kIsWhole ? start + i : least<uint32>(start + i, S::kColumns - 1)));
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Entry entry{ranks[i], static_cast<int>(start + i)};
        const bool exists = kIsWhole || (first + i < kEach && start + i < S::kColumns);
        const bool is_left =
            kPicks == S::kK || entry.rank < last.rank || (entry.rank == last.rank && entry.column > last.column);
        if (exists && is_left) insert(list, entry);
      }
    }
  }

  /// It has a higher column than those that are listed, and so goes behind its equals.
  static DEVICE void insert(Entry (&list)[kListed], Entry entry) {
    const auto beats = [&](Entry other) { return other.column < 0 || entry.rank > other.rank; };
    __builtin_assume(entry.column >= 0);
    UNROLL
    for (int i = kListed - 1; i >= 0; --i) {
      const Entry before = list[greatest(i - 1, 0)];
      if (beats(list[i])) list[i] = i > 0 && beats(before) ? before : entry;
    }
  }

  /// The lane that had it calls `take(column)`. Among equals that is the lowest lane, which has the lowest columns.
  static DEVICE Entry pop_best(Entry (&list)[kListed], auto take) {
    const Entry own = list[0];
    const uint32 rank = __reduce_max_sync(kAllLanes, own.rank);
    const uint32 holders = __ballot_sync(kAllLanes, own.rank == rank && own.column >= 0);
    const uint32 lane_bit = 1U << lane_index();
    const bool wins = (holders & (2 * lane_bit - 1)) == lane_bit;
    if (wins) take(own.column);
    UNROLL
    for (int i = 0; i < kListed; ++i) {
      if (wins) list[i] = i + 1 < kListed ? list[i + 1] : Entry{};
    }
    return kPicks == S::kK ? Entry{} : Entry{rank, __shfl_sync(kAllLanes, own.column, __ffs(holders) - 1)};
  }
};

}  // namespace fusemm::device
