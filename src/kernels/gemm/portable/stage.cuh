// One step's part of an operand, in shared memory.
#pragma once

#include "kernels/common/base.cuh"

namespace fusemm::device::portable {

/// `Rows` by `TileK` elements of format T, in lines that run the same way as in global memory: along K, or if
/// `Transposed` along the rows. Lines are padded so that a warp's reads meet no bank twice.
template <class T, int Rows, int TileK, bool Transposed>
struct Stage {
  using Format = T;
  static constexpr bool kTransposed = Transposed;
  static constexpr int kLines = Transposed ? TileK : Rows;
  static constexpr int kLength = Transposed ? Rows : TileK;
  static constexpr int kElementBytes = T::kBits / 8;
  static constexpr int kChunk = 16 / kElementBytes;  ///< The elements of one 16-byte access.
  static constexpr int kPitch = kLength * kElementBytes | (Transposed && kElementBytes >= 4 ? 32 : 16);

  alignas(16) char bytes[kLines * kPitch];

  static DEVICE int offset(int row, int k) {
    return Transposed ? k * kPitch + row * kElementBytes : row * kPitch + k * kElementBytes;
  }

  /// The item at (`row`, `k`), counted from the offset `origin`.
  template <class Item>
  DEVICE Item& at(int origin, int row, int k) {
    return *reinterpret_cast<Item*>(bytes + origin + offset(row, k));
  }

  template <class Item>
  DEVICE const Item& at(int origin, int row, int k) const {
    return *reinterpret_cast<const Item*>(bytes + origin + offset(row, k));
  }
};

}  // namespace fusemm::device::portable
