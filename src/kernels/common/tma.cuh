// TMA copies: boxes of tensors between global and shared memory.
#pragma once

#include "kernels/common/barrier.cuh"

namespace fusemm::device {

struct alignas(64) TensorMap {
  uint64 opaque[16];
};

/// A box's first element, innermost coordinate first.
struct TmaCoordinates {
  int x, y, z;
};

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

/// The blocks of a cluster that want the same tile. Each fetches one part of it, for all.
struct Multicast {
  int first_line;  ///< Of this block's part.
  uint16 ranks;    ///< A bit for each, or 0 if it is alone.
};

DEVICE void tma_load(uint32 destination, const TensorMap& map, TmaCoordinates at, Barrier& barrier, uint64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier.address()), "l"(policy)
      : "memory");
}

DEVICE void tma_load(uint32 destination, const TensorMap& map, TmaCoordinates at, Barrier& barrier, uint64 policy,
                     const Multicast& multicast) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier.address()), "h"(multicast.ranks), "l"(policy)
      : "memory");
}

/// Of a tensor of rank 4.
DEVICE void tma_load(uint32 destination, const TensorMap& map, int4 at, Barrier& barrier, uint64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address()), "l"(policy)
      : "memory");
}

/// Of adjacent bytes, which need no map.
DEVICE void bulk_load(uint32 destination, const void* source, int bytes, Barrier& barrier, uint64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

/// Brings a box as far as L2.
DEVICE void tma_prefetch(const TensorMap& map, TmaCoordinates at, uint64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "l"(policy));
}

/// Lets TMA and wgmma see this thread's writes to shared memory.
DEVICE void tma_store_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void tma_store(uint32 params, const TensorMap& map, TmaCoordinates at) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(params)
               : "memory");
}

DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but this thread's `Pending` latest groups of stores have read their shared memory.
template <int Pending>
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace fusemm::device
