// One step's part of an operand, in shared memory.
#pragma once

#include "kernels/common/base.cuh"

namespace fusemm::device::portable {

/// `Rows` by `Depth` elements of format T, in lines that run the same way as in global memory: along the depth, or if
/// `Transposed` along the rows. Lines are padded so that a warp's reads meet no bank twice.
template <class T, int Rows, int Depth, bool Transposed>
struct Stage {
  using Format = T;
  static constexpr bool kTransposed = Transposed;
  static constexpr int kLines = Transposed ? Depth : Rows;
  static constexpr int kLength = Transposed ? Rows : Depth;
  static constexpr int kElementBytes = T::kBits / 8;
  static constexpr int kChunk = 16 / kElementBytes;  ///< The elements of one 16-byte access.
  static constexpr int kPitch = kLength * kElementBytes | (Transposed && kElementBytes >= 4 ? 32 : 16);

  alignas(16) char bytes[kLines * kPitch];

  static DEVICE int offset(int row, int depth) {
    return Transposed ? depth * kPitch + row * kElementBytes : row * kPitch + depth * kElementBytes;
  }

  /// The item so many rows and so much depth from the offset `origin`.
  template <class Item>
  DEVICE Item& at(int origin, int row, int depth) {
    return *reinterpret_cast<Item*>(bytes + origin + offset(row, depth));
  }

  template <class Item>
  DEVICE const Item& at(int origin, int row, int depth) const {
    return *reinterpret_cast<const Item*>(bytes + origin + offset(row, depth));
  }
};

}  // namespace fusemm::device::portable
