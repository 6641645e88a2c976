// The copy engine: boxes of rank-3 tensors between global and shared memory.
#pragma once

#include "kernels/gemm/sm90/barrier.cuh"

namespace fusemm::device {

struct alignas(64) TensorMap {
  uint64 opaque[16];
};

/// A box's first element, innermost coordinate first.
struct Corner {
  int x, y, z;
};

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

/// The blocks of a cluster that want the same tile. Each fetches one part of it, for all.
struct Sharing {
  int first_line;  ///< Of this block's part.
  uint16 ranks;    ///< A bit for each, or 0 if it is alone.
};

DEVICE void load_box(uint32 destination, const TensorMap& map, Corner corner, Barrier& barrier, uint64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address()), "l"(policy)
      : "memory");
}

DEVICE void load_box(uint32 destination, const TensorMap& map, Corner corner, Barrier& barrier, uint64 policy,
                     const Sharing& sharing) {
  if (sharing.ranks == 0) return load_box(destination, map, corner, barrier, policy);
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(destination),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address()), "h"(sharing.ranks), "l"(policy)
      : "memory");
}

/// Brings a box as far as L2.
DEVICE void prefetch_box(const TensorMap& map, Corner corner, uint64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(&map),
               "r"(corner.x), "r"(corner.y), "r"(corner.z), "l"(policy));
}

/// Lets the copy engine see this thread's writes to shared memory.
DEVICE void fence_for_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void store_box(uint32 source, const TensorMap& map, Corner corner) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(source)
               : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but this thread's `Pending` latest groups of stores have read their shared memory.
template <int Pending>
DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace fusemm::device
