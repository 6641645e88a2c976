// An 8- or 16-bit operand, which the tensor cores read straight from shared memory.
#pragma once

#include "kernels/gemm/sm90/schedule.cuh"
#include "kernels/gemm/sm90/tma.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"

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

  /// The copy engine is several times slower at filling a line past the end with zeros than at fetching one, and the
  /// results of such rows are never used. So the box that crosses the end is a lower one, and those beyond are left
  /// out.
  struct Maps {
    struct {
      TensorMap whole, edge;
    } parts[Parts];
  };

  static DEVICE void prepare(const Maps& maps) {
    UNROLL
    for (const auto& part : maps.parts) {
      prefetch_map(part.whole);
      prefetch_map(part.edge);
    }
  }

  /// What is left out of each stage of the tile at `row`.
  static DEVICE int missing_bytes(const Source& source, int row) {
    return (kPartRows - least(greatest(source.rows - row, 0), kPartRows)) * (kBytes / kPartRows);
  }

  /// Calls `copy(offset in the stage, map, corner)` for each box of this block's share.
  template <class Copy>
  static DEVICE void for_each_box(const Maps& maps, const Source& source, const Sharing& sharing, int batch, int row,
                                  int step, Copy copy) {
    const int first_line = sharing.first_line;
    const int rows_left = source.rows - row - first_line;
    if (rows_left <= 0) return;
    UNROLL
    for (int i = 0; i < kSlabs * Parts; ++i) {
      const int depth = step * Depth + i / Parts * kSlabDepth;
      const auto& part = maps.parts[i % Parts];
      const TensorMap& map = rows_left < source.part_lines ? part.edge : part.whole;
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
