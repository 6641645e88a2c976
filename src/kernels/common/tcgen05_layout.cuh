// The descriptors of tcgen05.mma, and where its matrices lie in tensor memory. Plain C++: the tests include this too.
#pragma once

namespace fusemm::device::tcgen05 {

enum class Operands : unsigned char { F16, BF16 };
/// The dimension of an operand that is contiguous in shared memory.
enum class Major : unsigned char { K, MN };

/// For f32 accumulators, and an A that is K-major. An illegal shape would compile, so it is refused here.
template <int M, int N>
constexpr unsigned instruction_descriptor(Operands operands, Major b) {
  static_assert((M == 64 || M == 128) && N % (M / 8) == 0 && N > 0 && N <= 256);
  constexpr unsigned kF32 = 1;
  const auto type = static_cast<unsigned>(operands);
  return kF32 << 4 | type << 7 | type << 10 | static_cast<unsigned>(b) << 16 | N / 8 << 17 | M / 16 << 24;
}

/// An operand in shared memory: lines of 128 bytes, swizzled, in groups of eight that start at multiples of 1024 bytes.
/// `slab_bytes` is the distance to the lines' next 128 bytes. Adding 1 to a descriptor moves it on by 16 bytes.
constexpr unsigned long long matrix_descriptor(unsigned address, Major major, unsigned slab_bytes) {
  constexpr unsigned long long kGroupBytes = 1024, kVersion = 1, kSwizzle128 = 2;
  const unsigned leading = major == Major::K ? 1 : slab_bytes / 16;  // No instruction's K leaves its slab.
  return (address & 0x3ffff) / 16 | leading << 16 | kGroupBytes / 16 << 32 | kVersion << 46 | kSwizzle128 << 61;
}

constexpr unsigned address_of(int lane, int column) { return lane << 16 | column; }

/// A matrix with M rows, as the four warps of a block load and store it. Each reaches only its quarter of the lanes,
/// and has a quarter of the rows there. With M = 64 those leave the quarter's upper half free, for another matrix.
template <int M>
struct Rows {
  static constexpr int kLanes = M / 4;  ///< Of a warp.

  static constexpr int first_lane(int warp) { return 32 * warp; }
  /// Among the warp's.
  static constexpr int row(int thread) { return thread % kLanes; }
  /// Of a load or store of `count` words.
  static constexpr int column(int thread, int word, int count) { return thread / kLanes * count + word; }
};

}  // namespace fusemm::device::tcgen05
