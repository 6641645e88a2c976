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
        buffers_(buffers_of(schedule)),
        warp_(warp_index() % 4) {}

  /// Waits until the buffer for the tile's `subtile`-th subtile is free.
  DEVICE void begin(int subtile) {
    turn_ = subtile == 0 || turn_ + 1 == buffers_ ? 0 : turn_ + 1;
    buffer_ = memory_ + turn_ * kBufferBytes;
    if (C::kStaged == 0 || (subtile > 0 && subtile < buffers_)) return;
    if (is_leader()) subtile == 0 ? tma_store_wait<0>() : tma_store_wait<C::kStagingBuffers - 1>();
    sync_threads(barrier_, kWarpgroup);
  }

  /// Takes the results of a patch's span `j` in row `i`, and lays them out as TMA's swizzle does.
  template <int N, class Patch, class Results>
  DEVICE void put(Index<N>, const Patch& patch, int i, int j, const Results& results) {
    if constexpr (Patch::kWidth == 1 && C::staged_element_bytes(N) == 2) {
      // Lone halves go four rows at a time, and stmatrix puts each beside those of the neighbouring lanes.
      halves_[N][i % 4] = results.word[0];
      if (i % 4 < 3) return;
      const uint32 thread = threadIdx.x % kWarpgroup;
      store_transposed(at(N, i / 4 * 16 + thread % 16, (thread / 32 * 16 + j * 8) * 2), halves_[N]);
    } else {
      const uint32 byte = (patch.column(j) - patch.side) * C::staged_element_bytes(N);
      *reinterpret_cast<Results*>(at(N, patch.row(i) - patch.top, byte)) = results;
    }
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
    const int row = kBoxRows == kRows ? 0 : warp_ * kBoxRows;
    uint32 box = shared_address(buffer_);
    UNROLL
    for (int n = 0; n < C::kStaged; ++n) {
      UNROLL
      for (int column = 0; column < kColumns; column += line_bytes(n) / C::staged_element_bytes(n)) {
        if (!C::kElastic || place.row + row < place.row_end)
          tma_store(box + row * line_bytes(n), maps_.of[n], {place.column + column, place.row + row, batch});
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
  static_assert(kRows / kBoxRows <= kWarpgroup / 32);

  static DEVICE constexpr int line_bytes(int n) { return least(128, kColumns * C::staged_element_bytes(n)); }
  /// Each box of rows is sent by the first thread of a warp.
  static DEVICE bool is_leader() { return threadIdx.x % 32 == 0 && threadIdx.x % kWarpgroup < kRows / kBoxRows * 32; }

  /// Two 8x8 matrices of halves, whose columns become the lines at the first 16 lanes' addresses.
  static DEVICE void store_transposed(char* line, const uint16 (&halves)[4]) {
    asm volatile(
        "{.reg .b32 a, b;\n"
        "mov.b32 a, {%1, %2};\n"
        "mov.b32 b, {%3, %4};\n"
        "stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {a, b};}" ::"r"(shared_address(line)),
        "h"(halves[0]), "h"(halves[1]), "h"(halves[2]), "h"(halves[3])
        : "memory");
  }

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
  const int barrier_, buffers_, warp_;
  int turn_ = 0;
  char* buffer_ = nullptr;
  uint16 halves_[greatest(C::kStaged, 1)][4];
};

}  // namespace fusemm::device
