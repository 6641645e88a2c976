// Takes a warp's rows of the query to shared memory, where they lie as the keys do.
#pragma once

#include "kernels/attention/query.cuh"
#include "kernels/attention/tma/tile.cuh"

namespace fusemm::device::attention {

template <class C>
class StagedQueries {
  static constexpr int kOctets = C::Orientation::kOctets;
  static constexpr int kOwnChunks = ceil_div(C::kKeySize, 32);

 public:
  using Tile = SlabTile<C::kRows, C::kKeySize>;

  DEVICE void load(const Problem& p, const Segment& segment, int first_row) {
    UNROLL
    for (int i = 0; i < kOctets; ++i)
      rows_[i].template load<8>(p, segment, first_row + row(i), [](int n) { return 8 * chunk(n); });
  }

  /// `gains` are from the conversion of each octet.
  DEVICE void store(char* tile, int first_row, float (&gains)[kOctets]) {
    UNROLL
    for (int i = 0; i < kOctets; ++i) {
      gains[i] = rows_[i].convert();
      UNROLL
      for (int n = 0; n < kOwnChunks; ++n) {
        const uint32* pairs = rows_[i].pairs + 4 * n;
        if (4 * n + lane_index() % 4 >= Tile::kChunks) break;
        Tile::chunk(tile, first_row + row(i), chunk(n)) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }

 private:
  static DEVICE int row(int octet) { return octet * 8 + lane_index() / 4; }
  /// Of a row's chunks, a lane has every fourth. If they do not come out even, the last is taken twice.
  static DEVICE int chunk(int i) { return least(4 * i + lane_index() % 4, Tile::kChunks - 1); }

  QueryRow<C, 4 * kOwnChunks> rows_[kOctets];
};

}  // namespace fusemm::device::attention
