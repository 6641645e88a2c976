// An 8- or 16-bit operand, which the tensor cores read straight from shared memory.
#pragma once

#include "kernels/common/tma.cuh"
#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/sm90/schedule.cuh"

namespace fusemm::device {

/// A stage holds `Rows` x `TileK` elements as swizzle atoms, each with 128 bytes of K. Only 16-bit operands can be
/// `MnMajor`, that is, contiguous along their rows and not K. With two `Parts`, gate and up, each is half of the rows.
template <int Rows, int TileK, int ElementBytes, bool MnMajor, int Parts>
struct DenseLoader {
  static constexpr bool kInRegisters = false, kIsSupplied = false, kReordersTokens = false;
  static constexpr int kParts = Parts, kPartRows = Rows / Parts;
  static constexpr int kLine = 128;
  static constexpr int kAtomK = kLine / ElementBytes;
  static constexpr int kAtoms = TileK / kAtomK;
  static constexpr int kMmasPerAtom = 4;
  static constexpr int kBytes = kAtoms * Rows * kLine;

  /// TMA is several times slower at filling a line past the end with zeros than at fetching one, and the results of
  /// such rows are never used. So the box that crosses the end is a lower one, and those beyond are left out.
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
  static DEVICE int missing_bytes(const OperandParams& params, int row) {
    return (params.tile_rows - least(greatest(params.rows - row, 0), params.tile_rows)) * (kBytes / kPartRows);
  }

  /// Calls `copy(offset in the stage, map, coordinates)` for each box of this block's share.
  template <class Copy>
  static DEVICE void for_each_box(const Maps& maps, const OperandParams& params, const Multicast& multicast, int batch,
                                  int row, int step, Copy copy) {
    const int first_line = multicast.first_line;
    const int rows_left = params.rows - row - first_line;
    if (rows_left <= 0) return;
    UNROLL
    for (int i = 0; i < kAtoms * Parts; ++i) {
      const int k = step * TileK + i / Parts * kAtomK;
      const auto& part = maps.parts[i % Parts];
      const TensorMap& map = rows_left < params.block_lines ? part.edge : part.whole;
      if constexpr (MnMajor) {
        UNROLL
        for (int block = 0; block < kPartRows; block += kWgmmaM) {
          copy((i * kPartRows + block + first_line) * kLine, map, {row + block, k + first_line, batch});
        }
      } else {
        copy((i * kPartRows + first_line) * kLine, map, {k, row + first_line, batch});
      }
    }
  }

  /// The operand of the stage's `mma`-th instruction along K, from `row` on.
  static DEVICE uint64 descriptor(uint32 origin, int row, int mma) {
    constexpr int kAdvance = MnMajor ? 16 * kLine : 32;
    const int offset = mma / kMmasPerAtom * Rows * kLine + mma % kMmasPerAtom * kAdvance;
    return matrix_descriptor(origin + row * (kLine / 16), MnMajor ? kWgmmaM * kLine : 0) + uint32(offset) / 16;
  }
};

}  // namespace fusemm::device
