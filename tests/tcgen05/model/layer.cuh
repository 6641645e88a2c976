// A model of kernels/common/tcgen05.cuh that runs on sm_90, after the PTX manual. It keeps tensor memory in the
// kMemoryBytes of zeros at FUSEMM_MODEL_MEMORY, delays each result until it is waited for, and traps on what the manual
// forbids. A kernel that uses it has 128 threads and starts with a model::Scope.
//
// It does not see how operands get into shared memory: neither a missing proxy fence, nor a product issued too early.
#pragma once

#include "tests/tcgen05/model/allocation.cuh"
#include "tests/tcgen05/model/commits.cuh"
#include "tests/tcgen05/model/transfers.cuh"

namespace fusemm::device::tcgen05 {

DEVICE void allocate(uint32& address, uint32 columns) { model::allocate_columns(address, columns); }
DEVICE void stop_allocating() { model::give_up_allocating(); }
DEVICE void deallocate(uint32 address, uint32 columns) { model::free_columns(address, columns); }

DEVICE void multiply(uint32 d, uint64 a, uint64 b, uint32 instruction, bool accumulates) {
  model::issue_product(d, a, true, b, instruction, accumulates);
}

DEVICE void multiply(uint32 d, uint32 a, uint64 b, uint32 instruction, bool accumulates) {
  model::issue_product(d, a, false, b, instruction, accumulates);
}

DEVICE void commit(Barrier& barrier) { model::issue_commit(barrier); }
DEVICE void wait_for_commit(Barrier& barrier, uint32 parity) { model::finish_commit(barrier, parity); }
DEVICE void sync_block() { model::end_epoch(); }

template <int Lanes, int Count>
concept TransferShape = (Lanes == 16 || Lanes == 32) && Count <= 128 && (Count & (Count - 1)) == 0;

template <int Lanes, int Count>
  requires TransferShape<Lanes, Count>
DEVICE void load(uint32 address, uint32 (&words)[Count]) {
  model::start_load({address, Lanes, Count}, words);
}

template <int Lanes, int Count>
  requires TransferShape<Lanes, Count>
DEVICE void store(uint32 address, const uint32 (&words)[Count]) {
  model::start_store({address, Lanes, Count}, words);
}

DEVICE void wait_for_loads() { model::finish_loads(); }
DEVICE void wait_for_stores() { model::finish_stores(); }

}  // namespace fusemm::device::tcgen05
