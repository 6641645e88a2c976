// Tensor memory and the tensor cores of sm_100a and sm_103a. Every tcgen05 instruction of the project is here, so that
// tests can put a model in this file's place (tests/tcgen05/model).
//
// An address in tensor memory has its lane in the upper 16 bits, and its column in the lower.
#pragma once

#include "kernels/common/barrier.cuh"

namespace fusemm::device::tcgen05 {

/// Called by a whole warp. Waits until the SM has the columns, and writes their address to `address`, in shared memory.
DEVICE void allocate(uint32& address, uint32 columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(shared_address(&address)),
               "r"(columns)
               : "memory");
}

/// Called by a whole warp. The block gives up its right to allocate more.
DEVICE void stop_allocating() { asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"); }

/// Called by the warp that allocated them.
DEVICE void deallocate(uint32 address, uint32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns) : "memory");
}

/// Called by one thread. Starts D = A B, or D += A B, for 16-bit operands. Both are described in shared memory.
DEVICE void multiply(uint32 d, uint64 a, uint64 b, uint32 instruction, bool accumulates) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p; }" ::"r"(d),
      "l"(a), "l"(b), "r"(instruction), "r"(uint32{accumulates})
      : "memory");
}

/// The same, with A in tensor memory.
DEVICE void multiply(uint32 d, uint32 a, uint64 b, uint32 instruction, bool accumulates) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, p; }" ::"r"(d),
      "r"(a), "l"(b), "r"(instruction), "r"(uint32{accumulates})
      : "memory");
}

/// `barrier` gets one arrival when all products that this thread has started are done.
DEVICE void commit(Barrier& barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

/// Called by whole warps. What they do next comes after the products of that phase.
DEVICE void wait_for_commit(Barrier& barrier, uint32 parity) {
  barrier.wait(parity);
  __syncwarp();
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

/// __syncthreads, which also orders the accesses to tensor memory that have been waited for.
DEVICE void sync_block() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
  __syncthreads();
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// Loads and stores are called by a whole warp, and move `Count` adjacent columns for each thread. With 32 lanes
// (.32x32b) thread t has lane t. With 16 (.16x32bx2), thread t + 16 has the columns that follow those of thread t.

#define FOUR(constraint, i) \
  constraint(words[i]), constraint(words[i + 1]), constraint(words[i + 2]), constraint(words[i + 3])

/// Nothing may touch `words` before `wait_for_loads`.
template <int Lanes, int Count>
DEVICE void load(uint32 address, uint32 (&words)[Count]) {
  if constexpr (Lanes == 32 && Count == 16) {
    asm volatile(
        "tcgen05.ld.sync.aligned.32x32b.x16.b32"
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
        : FOUR("=r", 0), FOUR("=r", 4), FOUR("=r", 8), FOUR("=r", 12)
        : "r"(address)
        : "memory");
  } else {
    static_assert(Lanes == 16 && Count == 8);
    asm volatile("tcgen05.ld.sync.aligned.16x32bx2.x8.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], 8;"
                 : FOUR("=r", 0), FOUR("=r", 4)
                 : "r"(address)
                 : "memory");
  }
}

template <int Lanes, int Count>
DEVICE void store(uint32 address, const uint32 (&words)[Count]) {
  if constexpr (Lanes == 32 && Count == 16) {
    asm volatile(
        "tcgen05.st.sync.aligned.32x32b.x16.b32"
        " [%0], {%1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16};" ::"r"(address),
        FOUR("r", 0), FOUR("r", 4), FOUR("r", 8), FOUR("r", 12)
        : "memory");
  } else if constexpr (Lanes == 32 && Count == 8) {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x8.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};" ::"r"(address),
                 FOUR("r", 0), FOUR("r", 4)
                 : "memory");
  } else if constexpr (Lanes == 16 && Count == 8) {
    asm volatile("tcgen05.st.sync.aligned.16x32bx2.x8.b32 [%0], 8, {%1, %2, %3, %4, %5, %6, %7, %8};" ::"r"(address),
                 FOUR("r", 0), FOUR("r", 4)
                 : "memory");
  } else {
    static_assert(Lanes == 16 && Count == 4);
    asm volatile("tcgen05.st.sync.aligned.16x32bx2.x4.b32 [%0], 4, {%1, %2, %3, %4};" ::"r"(address), FOUR("r", 0)
                 : "memory");
  }
}

#undef FOUR

/// Called by a whole warp, for all that it has started.
DEVICE void wait_for_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
DEVICE void wait_for_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

}  // namespace fusemm::device::tcgen05
