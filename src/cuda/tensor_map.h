#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace fusemm::cuda {

/// TMA's description of a tensor, as kernels receive it.
struct alignas(64) TensorMap {
  std::array<std::byte, 128> opaque{};
};

/// A tensor and the box in which it is copied, innermost dimension first. Elements are just bits.
struct TensorMapShape {
  int element_bytes = 1;  ///< 1, 2, 4 or 8.
  unsigned rank = 3;      ///< Or 4.
  std::array<std::uint64_t, 4> extent{1, 1, 1};
  std::array<std::uint64_t, 3> stride_bytes{16, 16};
  std::array<std::uint32_t, 4> box{1, 1, 1};
  int swizzle_bytes = 0;      ///< 0, 32, 64 or 128.
  int promotion_bytes = 128;  ///< How much L2 fetches around a miss: 0, 64, 128 or 256.
};

/// Out-of-bounds elements read as zero. Cheap enough to call on every launch.
TensorMap encode_tensor_map(const TensorMapShape& shape, const void* address);

}  // namespace fusemm::cuda
