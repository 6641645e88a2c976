// Which rows a block has. A grouped launch has enough blocks for any counts, and those left over get none.
//
// `Counts` is an Address, as in source.cuh. All lanes of a warp call `share_of` together.
#pragma once

#include "kernels/common/base.cuh"

namespace fusemm::device::portable {

/// A tile starts at `row`, and its expert's rows end at `end`.
struct Share {
  int batch, row, end;
  bool is_spare;  ///< No expert has these rows, so their accumulators are 0.

  DEVICE bool is_empty() const { return row >= end; }
};

struct NoExperts {
  template <int Rows, class Arguments>
  static DEVICE Share share_of(const Arguments& p, int /*batches*/, int batch, int row_tile) {
    __builtin_assume(row_tile * Rows < p.rows);
    return {batch, row_tile * Rows, p.rows, false};
  }
};

template <class Counts, class Arguments>
DEVICE int count_of(const Arguments& p, int batch, int most) {
  const int count = *reinterpret_cast<const int*>(Counts::buffer(p) + Counts::batch_offset(p, batch));
  return least(greatest(count, 0), most);
}

template <class Counts>
struct Masked {
  template <int Rows, class Arguments>
  static DEVICE Share share_of(const Arguments& p, int /*batches*/, int batch, int row_tile) {
    pdl_wait();
    return {batch, row_tile * Rows, count_of<Counts>(p, batch, p.rows), false};
  }
};

/// Each expert starts a new tile. The experts' tiles are numbered in turn, and those of the spare rows come last.
template <class Counts>
struct Contiguous {
  template <int Rows, class Arguments>
  static DEVICE Share share_of(const Arguments& p, int batches, int /*batch*/, int row_tile) {
    pdl_wait();
    int taken = 0;
    ROLLED
    for (int first = 0; first < batches; first += 32) {
      const int batch = first + lane_index();
      const int left = p.rows - taken;
      const uint32 count = batch < batches ? count_of<Counts>(p, batch, left) : 0;
      const int begin = sum_below(count, left), end = least<uint32>(begin + count, left);
      const int tiles = ceil_div(end - begin, Rows);
      const int tiles_so_far = sum_below(tiles, left) + tiles;
      if (const uint32 reached = __ballot_sync(kAllLanes, row_tile < tiles_so_far); reached != 0) {
        const int owner = __ffs(reached) - 1;
        const int row = __shfl_sync(kAllLanes, begin + (row_tile - tiles_so_far + tiles) * Rows, owner);
        return {first + owner, taken + row, taken + __shfl_sync(kAllLanes, end, owner), false};
      }
      taken += __shfl_sync(kAllLanes, end, 31);
      row_tile -= __shfl_sync(kAllLanes, tiles_so_far, 31);
    }
    return {batches - 1, taken + least(row_tile * Rows, p.rows - taken), p.rows, true};
  }
};

}  // namespace fusemm::device::portable
