// How the operands of wgmma lie in shared memory.
#pragma once

#include "kernels/common/wgmma.cuh"

namespace fusemm::device::attention {

/// `Lines` heads of `Size` elements, cut into slabs that have 128 bytes of each. Chunks of 16 bytes are swizzled.
template <int Lines, int Size, int Bits = 16>
struct SlabTile {
  static constexpr int kSlabSize = 1024 / Bits;
  static constexpr int kSlabs = ceil_div(Size, kSlabSize), kSlabBytes = 128 * Lines, kBytes = kSlabs * kSlabBytes;
  static constexpr int kChunks = Size * Bits / 128;  ///< Of a line.

  static DEVICE uint4& chunk(char* tile, uint32 line, uint32 index) {
    return *reinterpret_cast<uint4*>(tile + index / 8 * kSlabBytes + line * 128 + (index % 8 ^ line % 8) * 16);
  }

  static DEVICE uint64 descriptor(const char* tile) {
    return matrix_descriptor(origin_of(shared_address(tile)), kSlabBytes);
  }
  /// What takes a descriptor on by so many times 16 dimensions, or 16 lines.
  static DEVICE constexpr int dimensions(int blocks) { return blocks / 4 * (kSlabBytes / 16) + blocks % 4 * 2; }
  static DEVICE constexpr int lines(int blocks) { return blocks * 128; }
};

/// A step's keys and then its values, unless those are a part of the keys.
template <class C, int Bits>
struct CacheTiles {
  using Keys = SlabTile<C::kKeys, C::kKeySize, Bits>;
  using Values = SlabTile<C::kKeys, C::kValueSize, Bits>;
  static constexpr int kValueOffset = C::kLatent ? 0 : Keys::kBytes;
  static constexpr int kBytes = Keys::kBytes + (C::kLatent ? 0 : Values::kBytes);
};

}  // namespace fusemm::device::attention
