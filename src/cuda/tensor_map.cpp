#include "cuda/tensor_map.h"

#include <bit>
#include <span>

#include "cuda/driver.h"
#include "support/text.h"

namespace fusemm::cuda {
namespace {

CUtensorMapDataType element_of(int bytes) {
  switch (bytes) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    case 8: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
    default: fail("a tensor map cannot have elements of {} bytes", bytes);
  }
}

CUtensorMapSwizzle swizzle_of(int bytes) {
  switch (bytes) {
    case 0: return CU_TENSOR_MAP_SWIZZLE_NONE;
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: fail("a tensor map cannot swizzle {} bytes", bytes);
  }
}

CUtensorMapL2promotion promotion_of(int bytes) {
  switch (bytes) {
    case 0: return CU_TENSOR_MAP_L2_PROMOTION_NONE;
    case 64: return CU_TENSOR_MAP_L2_PROMOTION_L2_64B;
    case 128: return CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    case 256: return CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    default: fail("a tensor map cannot promote {} bytes", bytes);
  }
}

}  // namespace

TensorMap encode_tensor_map(const TensorMapShape& shape, const void* address) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  constexpr std::array<cuuint32_t, 4> kEveryElement{1, 1, 1, 1};
  current_context();  // The driver wants one even for this.
  CUtensorMap map;
  const CUresult result = driver().cuTensorMapEncodeTiled(
      &map, element_of(shape.element_bytes), shape.rank, const_cast<void*>(address), shape.extent.data(),
      shape.stride_bytes.data(), shape.box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      swizzle_of(shape.swizzle_bytes), promotion_of(shape.promotion_bytes), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    check(result,
          format("encoding a tensor map at {} ({}-byte elements, extent {}, byte strides {}, box {}, swizzle {})",
                 address, shape.element_bytes, join(std::span(shape.extent).first(shape.rank), "x"),
                 join(std::span(shape.stride_bytes).first(shape.rank - 1)),
                 join(std::span(shape.box).first(shape.rank), "x"), shape.swizzle_bytes));
  }
  return std::bit_cast<TensorMap>(map);
}

}  // namespace fusemm::cuda
