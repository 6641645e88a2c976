// What the model takes from the GPU that it runs on, beyond CUDA's intrinsics.
#pragma once

#include "kernels/common/barrier.cuh"

/// Kernels call the layer from unrolled loops, and would take long to compile with a copy of the model in each.
#define OUTLINED inline __device__ __noinline__

extern "C" __device__ void __assertfail(const char* message, const char* file, unsigned line, const char* function,
                                        size_t character_bytes);

namespace fusemm::device::tcgen05::model {

DEVICE uint32 sm_index() {
  uint32 index;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

/// A few bytes that are the block's own: the scratch of cooperative groups, which no kernel here uses, in the shared
/// memory that the system reserves. No register would do as a key: %smid and %warpid may change when a block is
/// preempted, and blockIdx is the same in launches that overlap.
DEVICE void* block_scratch() {
  uint32 address;
  asm("mov.u32 %0, %%reserved_smem_offset_1;" : "=r"(address));
  return __cvta_shared_to_generic((address + 7) / 8 * 8);
}

/// The block's dynamic shared memory, with addresses as descriptors have them.
struct Window {
  const char* bytes;
  uint32 begin, end;
};

DEVICE Window shared_window() {
  extern __shared__ __align__(1024) char window_bytes[];
  uint32 size;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(size));
  const uint32 begin = shared_address(window_bytes) & 0x3ffff;
  return {window_bytes, begin, begin + size};
}

DEVICE float widen(uint16 element, bool is_bf16) {
  float from_f16;
  asm("cvt.f32.f16 %0, %1;" : "=f"(from_f16) : "h"(element));
  return is_bf16 ? __uint_as_float(uint32{element} << 16) : from_f16;
}

}  // namespace fusemm::device::tcgen05::model
