// How `tiled` writes results: subtile by subtile into shared memory, from where TMA takes them while the
// tensor cores go on.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/common/tma.cuh"
#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/sm90/schedule.cuh"

namespace fusemm::device {

template <class C>
struct ResultMaps {
  TensorMap of[greatest(C::kStaged, 1)];
};

/// One warpgroup's buffers. Each holds a subtile, 64 rows of A by C::kSubtile rows of B, of every staged result.
template <class C>
class Staging {
 public:
  static constexpr int kRows = C::kTransposed ? C::kSubtile : kWgmmaM;
  static constexpr int kColumns = C::kTransposed ? kWgmmaM : C::kSubtile;

  /// The bytes of a buffer that come before result `n`'s.
  static DEVICE constexpr int start_of(int n) {
    int bytes = 0;
    for (int before = 0; before < n; ++before) bytes += kRows * kColumns * C::staged_element_bytes(before);
    return bytes;
  }
  static constexpr int kBufferBytes = start_of(C::kStaged);

  /// An elastic kernel gets further buffers where its stages leave room.
  static DEVICE int buffers_of(const Schedule& schedule) {
    return C::kElastic ? schedule.staging_buffers : C::kStagingBuffers;
  }
  static DEVICE int bytes_of(const Schedule& schedule) { return buffers_of(schedule) * kBufferBytes; }

  DEVICE Staging(char* memory, const Schedule& schedule, const ResultMaps<C>& maps, int warpgroup)
      : memory_(memory + warpgroup * bytes_of(schedule)),
        maps_(maps),
        barrier_(1 + warpgroup),
        buffers_(buffers_of(schedule)) {}

  /// Waits until the buffer for the tile's `subtile`-th subtile is free.
  DEVICE void begin(int subtile) {
    turn_ = subtile == 0 || turn_ + 1 == buffers_ ? 0 : turn_ + 1;
    buffer_ = memory_ + turn_ * kBufferBytes;
    if (C::kStaged == 0 || (subtile > 0 && subtile < buffers_)) return;
    if (is_leader()) subtile == 0 ? tma_store_wait<0>() : tma_store_wait<C::kStagingBuffers - 1>();
    sync_threads(barrier_, kWarpgroup);
  }

  /// Takes adjacent results at a position within the subtile, and lays them out as TMA's swizzle does.
  template <int N, class Results>
  DEVICE void put(Index<N>, uint32 row, uint32 column, const Results& results) const {
    *reinterpret_cast<Results*>(at(N, row, column * C::staged_element_bytes(N))) = results;
  }

  /// Sends the subtile to its place in the results.
  DEVICE void end(Tile place, const auto& arguments) const {
    if (C::kStaged == 0) return;
    tma_store_fence();
    sync_threads(barrier_, kWarpgroup);
    if constexpr (C::kExperts > 0) {
      // TMA stops only at the tensor's edge, and the rows that follow are another expert's.
      if (place.row + kRows > place.row_end) return copy_rows(place, arguments);
    }
    if (!is_leader()) return;
    const int batch = C::kExperts > 0 && !C::kMasked ? 0 : place.batch;
    uint32 box = shared_address(buffer_);
    UNROLL
    for (int n = 0; n < C::kStaged; ++n) {
      UNROLL
      for (int column = 0; column < kColumns; column += line_bytes(n) / C::staged_element_bytes(n)) {
        UNROLL
        for (int row = 0; row < kRows; row += kBoxRows) {
          if (!C::kElastic || place.row + row < place.row_end)
            tma_store(box + row * line_bytes(n), maps_.of[n], {place.column + column, place.row + row, batch});
        }
        box += kRows * line_bytes(n);
      }
    }
    tma_store_commit();
  }

  /// Shared memory must outlive the copies.
  DEVICE void drain() const {
    if (C::kStaged > 0 && is_leader()) tma_store_wait<0>();
  }

 private:
  /// An elastic tile may end within a subtile, and the rows that follow are another block's.
  static constexpr int kBoxRows = C::kElastic ? kElasticStep : kRows;

  static DEVICE constexpr int line_bytes(int n) { return least(128, kColumns * C::staged_element_bytes(n)); }
  static DEVICE bool is_leader() { return threadIdx.x % kWarpgroup == 0; }

  DEVICE char* at(int n, uint32 row, uint32 byte) const {
    const uint32 line = line_bytes(n);
    const uint32 swizzle = row * line / 128 % (line / 16) * 16;
    return buffer_ + start_of(n) + (byte / line * kRows + row) * line + (byte % line ^ swizzle);
  }

  DEVICE void copy_rows(Tile place, const auto& arguments) const {
    UNROLL
    for (int n = 0; n < C::kStaged; ++n) {
      const uint32 pieces = kColumns * C::staged_element_bytes(n) / 16;
      ROLLED
      for (uint32 i = threadIdx.x % kWarpgroup; place.row + int(i / pieces) < place.row_end; i += kWarpgroup) {
        const int column = place.column + i % pieces * (kColumns / pieces);
        if (column >= arguments.columns) continue;
        *reinterpret_cast<uint4*>(C::staged_address(arguments, n, place.batch, place.row + i / pieces, column)) =
            *reinterpret_cast<const uint4*>(at(n, i / pieces, i % pieces * 16));
      }
    }
    if (is_leader()) tma_store_commit();  // `begin` counts one group for each subtile.
  }

  char* const memory_;
  const ResultMaps<C>& maps_;
  const int barrier_, buffers_;
  int turn_ = 0;
  char* buffer_ = nullptr;
};

}  // namespace fusemm::device
