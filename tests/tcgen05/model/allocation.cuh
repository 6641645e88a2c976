// The life of a block and of its columns. Those pass from block to block, so the fences here span the device.
#pragma once

#include "tests/tcgen05/model/hazards.cuh"

namespace fusemm::device::tcgen05::model {

/// Every thread makes one before it uses the layer, and keeps it to the end of the kernel.
class Scope {
 public:
  DEVICE Scope() { enter(); }
  Scope(const Scope&) = delete;
  DEVICE ~Scope() { leave(); }

 private:
  static OUTLINED void enter() {
    require(blockDim.x == 32 * kWarps && blockDim.y * blockDim.z == 1 && sm_index() < kMaxSms,
            MODEL_RULE("not modelled: a block that is not 128 threads, or so many SMs"));
    if (threadIdx.x == 0) {
      Sm& sm = all_memory().sms[sm_index()];
      uint32 slot = 0;
      retry(MODEL_RULE("not modelled: so many blocks on an SM"), [&] {
        slot = (slot + 1) % kMaxBlocksOfSm;
        return atomicExch(&sm.blocks[slot].is_taken, 1u) == 0;
      });
      __threadfence();
      anchor() = {.sm = &sm, .block = &sm.blocks[slot]};
    }
    __syncthreads();
    ROLLED
    for (uint32 i = threadIdx.x; i < sizeof(Books); i += 32 * kWarps) reinterpret_cast<char*>(&books())[i] = 0;
    __syncthreads();
  }

  /// The last thread checks. A barrier would pair with the sync_block of warps that have not yet left.
  static OUTLINED void leave() {
    const Accesses& unwaited = this_warp().unwaited;
    const uint32 half = lane_index() / 16, word = lane_index() % 16;
    require((unwaited.loads.words[half][word] | unwaited.stores.words[half][word]) == 0,
            MODEL_RULE("a warp ends with loads or stores that have not been waited for"));
    __threadfence();
    if (atomicAdd(&books().finished_threads, 1u) != 32 * kWarps - 1) return;
    __threadfence();
    require(books().units == 0, MODEL_RULE("a block ends with columns that have not been freed"));
    for (const Quarter& quarter : books().quarters)
      require(quarter.computed == books().issued, MODEL_RULE("a block ends with products or commits in flight"));
    __threadfence();
    atomicExch(&anchor().block->is_taken, 0u);
  }
};

/// Returns the first column. It takes the highest, so that a kernel cannot count on 0.
DEVICE uint32 take_columns(uint32 columns) {
  uint32& units = anchor().sm->units;
  uint32 column = 0;
  retry(MODEL_RULE("an allocation waits for columns that are never freed"), [&] {
    const uint32 taken = read_afresh(units);
    for (column = kColumns - columns; units_of(column, columns) & taken; column -= columns) {
      if (column == 0) return false;
    }
    return atomicCAS(&units, taken, taken | units_of(column, columns)) == taken;
  });
  __threadfence();
  return column;
}

OUTLINED void allocate_columns(uint32& address, uint32 columns) {
  require(__isShared(&address), MODEL_RULE("an allocation's address goes outside shared memory"));
  meet(Call::kAllocate, shared_address(&address), columns);
  forbid(problem_with_column_count(columns));
  once_locked([&] {
    const uint32 last = books().last_allocation;
    require(!books().has_stopped_allocating, MODEL_RULE("an allocation after stop_allocating"));
    require(last == 0 || columns <= last, MODEL_RULE("an allocation larger than the one before"));
    require(last == 0 || books().allocating_warp == warp_number(), MODEL_RULE("two warps allocate or deallocate"));
    books().last_allocation = columns;
    books().allocating_warp = warp_number();
  });
  const uint32 first = __shfl_sync(kAllLanes, lane_index() == 0 ? take_columns(columns) : 0, 0);
  __syncwarp();
  ROLLED
  for (uint32 i = lane_index(); i < columns * kLanes; i += 32) at({i % kLanes, first + i / kLanes}) = kPoison;
  once_locked([&] {
    books().units |= units_of(first, columns);
    books().allocations[first / kUnit] = columns;
    address = first;
  });
}

OUTLINED void give_up_allocating() {
  meet(Call::kStop);
  once_locked([] { books().has_stopped_allocating = true; });
}

OUTLINED void free_columns(uint32 address, uint32 columns) {
  meet(Call::kDeallocate, address, columns);
  forbid(problem_with_column_count(columns));
  once_locked([&] {
    require(address < kColumns && address % kUnit == 0 && books().allocations[address / kUnit] == columns,
            MODEL_RULE("a deallocation that matches no allocation"));
    require(books().allocating_warp == warp_number(), MODEL_RULE("two warps allocate or deallocate"));
    admit_deallocation({kAllGroups, address, columns});
    books().allocations[address / kUnit] = 0;
    books().units &= ~units_of(address, columns);
    __threadfence();
    atomicAnd(&anchor().sm->units, ~units_of(address, columns));
  });
}

}  // namespace fusemm::device::tcgen05::model
