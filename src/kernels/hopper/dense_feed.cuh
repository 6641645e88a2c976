// An 8- or 16-bit operand, which the tensor cores read straight from shared memory.
#pragma once

#include "kernels/hopper/schedule.cuh"
#include "kernels/hopper/tma.cuh"
#include "kernels/hopper/wgmma.cuh"

namespace fusemm::device {

/// A stage holds `Rows` x `Depth` elements as slabs that are 128 bytes deep. Only 16-bit operands can be `RowsInner`,
/// that is, contiguous along their rows and not their depth.
/// With two `Parts`, gate and up, each is half of the rows.
template <int Rows, int Depth, int ElementBytes, bool RowsInner, int Parts>
struct DenseFeed {
  static constexpr bool kInRegisters = false;
  static constexpr int kParts = Parts, kPartRows = Rows / Parts;
  static constexpr int kLine = 128;
  static constexpr int kSlabDepth = kLine / ElementBytes;
  static constexpr int kSlabs = Depth / kSlabDepth;
  static constexpr int kMmasPerSlab = 4;
  static constexpr int kBytes = kSlabs * Rows * kLine;

  struct Maps {
    TensorMap data[Parts];
  };

  static DEVICE void prepare(const Maps& maps) {
    UNROLL
    for (const TensorMap& map : maps.data) prefetch_map(map);
  }

  /// Calls `copy(offset in the stage, map, corner)` for each box of this block's share.
  template <class Copy>
  static DEVICE void for_each_box(const Maps& maps, const Sharing& sharing, int batch, int row, int step, Copy copy) {
    const int first_line = sharing.first_line;
    UNROLL
    for (int i = 0; i < kSlabs * Parts; ++i) {
      const int depth = step * Depth + i / Parts * kSlabDepth;
      const TensorMap& map = maps.data[i % Parts];
      if constexpr (RowsInner) {
        UNROLL
        for (int block = 0; block < kPartRows; block += kBlockRows) {
          copy((i * kPartRows + block + first_line) * kLine, map, {row + block, depth + first_line, batch});
        }
      } else {
        copy((i * kPartRows + first_line) * kLine, map, {depth, row + first_line, batch});
      }
    }
  }

  /// The operand of the stage's `mma`-th instruction along the depth, from `row` on.
  static DEVICE uint64 descriptor(uint32 origin, int row, int mma) {
    constexpr int kAdvance = RowsInner ? 16 * kLine : 32;
    const int offset = mma / kMmasPerSlab * Rows * kLine + mma % kMmasPerSlab * kAdvance;
    return matrix_descriptor(origin + row * (kLine / 16), RowsInner ? kBlockRows * kLine : 0) + uint32(offset) / 16;
  }
};

}  // namespace fusemm::device
