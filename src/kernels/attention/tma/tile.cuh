// How TMA leaves heads in shared memory, which is how wgmma and tcgen05.mma take them. Plain C++: the tests include
// this too.
#pragma once

namespace fusemm::device::attention {

/// `Lines` heads of `Size` elements, cut into slabs that have 128 bytes of each. Chunks of 16 bytes are swizzled.
template <int Lines, int Size, int Bits = 16>
struct SlabTile {
  static constexpr int kSlabSize = 1024 / Bits;
  static constexpr int kSlabs = (Size + kSlabSize - 1) / kSlabSize;
  static constexpr int kSlabBytes = 128 * Lines, kBytes = kSlabs * kSlabBytes;
  static constexpr int kChunks = Size * Bits / 128;  ///< Of a line.

  template <class Byte>
  static constexpr Byte* chunk_at(Byte* tile, unsigned line, unsigned index) {
    return tile + index / 8 * kSlabBytes + line * 128 + (index % 8 ^ line % 8) * 16;
  }
#ifdef __CUDACC__
  static __device__ __forceinline__ uint4& chunk(char* tile, unsigned line, unsigned index) {
    return *reinterpret_cast<uint4*>(chunk_at(tile, line, index));
  }
#endif

  /// What takes a descriptor on by so many times 16 dimensions, or 16 lines.
  static constexpr int dimensions(int blocks) { return blocks / 4 * (kSlabBytes / 16) + blocks % 4 * 2; }
  static constexpr int lines(int blocks) { return blocks * 128; }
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
