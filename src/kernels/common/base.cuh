// What every device header needs. NVRTC has no standard library, and doing without one keeps compilation short.
#pragma once

// The newest architecture whose instructions may be used. It is lower where a GPU stands in for an older one.
#ifndef FUSEMM_ARCH
#define FUSEMM_ARCH __CUDA_ARCH__
#endif

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define DEVICE __device__ __forceinline__
// For a long lambda. Called for real, it would find all that it captures in local memory.
#define INLINED __attribute__((always_inline))

namespace fusemm::device {

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using int64 = long long;

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

/// Carries a compile-time number through a function's arguments.
template <int N>
struct Index {};

template <class T>
DEVICE constexpr T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
DEVICE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

template <class T>
DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
DEVICE void clear(T& value) {
  value = 0;
}
template <class T, int Count>
DEVICE void clear(T (&values)[Count]) {
  UNROLL
  for (T& value : values) clear(value);
}

inline constexpr uint32 kAllLanes = 0xffffffff;

DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/// The shuffle tells the compiler that the result is uniform, so that what derives from it stays in uniform registers.
DEVICE int warp_index() { return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0); }

/// Keeps a value in its register. ptxas would rather work out again, in every turn of a loop, what comes from
/// threadIdx.
DEVICE uint32 pinned(uint32 value) { return __shfl_sync(kAllLanes, value, lane_index()); }

/// The sum of the values of the lanes below ours, or `most` if that is less.
DEVICE uint32 sum_below(uint32 value, uint32 most) {
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32 other = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = least(value + other, most);
  }
  const uint32 below = __shfl_up_sync(kAllLanes, value, 1);
  return lane_index() == 0 ? 0 : below;
}

/// The sum over the lanes whose numbers differ from ours only in the bits of `Lanes`.
template <int Lanes>
DEVICE float sum_across(float value) {
  UNROLL
  for (int bit = 1; bit < 32; bit *= 2) {
    if (Lanes & bit) value += __shfl_xor_sync(kAllLanes, value, bit);
  }
  return value;
}

/// Barrier `id` among `threads` threads. Number 0 is __syncthreads'.
DEVICE void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

/// ptxas does not see the compiler's fences. It moves nothing across this event, which only a profiler notices.
DEVICE void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

DEVICE uint32 shared_address(const void* pointer) { return static_cast<uint32>(__cvta_generic_to_shared(pointer)); }

/// The block's dynamic shared memory. The shuffle keeps the address in a register; the compiler would otherwise read it
/// from a slow special register inside the loops.
DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(memory), 0)));
}

/// Lets the next kernel of the stream start. It still has to wait before it reads our results.
DEVICE void pdl_trigger() {
#if FUSEMM_ARCH >= 900 && !defined(FUSEMM_NO_PDL_TRIGGER)
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Before this a thread may read only packed weights, and write nothing.
DEVICE void pdl_wait() {
#if FUSEMM_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace fusemm::device
